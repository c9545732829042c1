"""What the models share beside their layers: loading a checkpoint, and the loss for training."""
