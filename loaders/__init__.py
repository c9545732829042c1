"""Ways to get a pipeline's weights."""
