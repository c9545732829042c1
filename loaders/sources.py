"""The names that weights go by. No torch."""

from pathlib import Path

DEFAULT_MODEL, DEFAULT_VAE = "m-a-p/YuE2-3B", "m-a-p/YuE2-Vae"
SYNTHETIC = "synthetic"


def is_on_hub(source: object) -> bool:
    """Whether `source` is a Hub id, which alone can have a revision."""
    return isinstance(source, str) and source != SYNTHETIC and not Path(source).expanduser().exists()
