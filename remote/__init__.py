"""The one file that the loaders of transformers and diffusers import from a model repository."""
