"""What makes the model fast. It knows ids and tensors, never a Song."""
