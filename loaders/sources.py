"""The names that weights go by. No torch."""

DEFAULT_MODEL, DEFAULT_VAE = "m-a-p/YuE2-3B", "m-a-p/YuE2-Vae"
SYNTHETIC = "synthetic"
