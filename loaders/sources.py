"""The names that weights go by. No torch."""

from pathlib import Path

DEFAULT_MODEL, DEFAULT_VAE = "m-a-p/YuE2-3B", "m-a-p/YuE2-Vae"
SYNTHETIC = "synthetic"
# ComfyUI's repository has SheetSage2 as one file. Unlike the authors' own, it needs no sign-in.
DEFAULT_TRANSCRIBER, TRANSCRIBER_LICENCE = "Comfy-Org/YuE2", "CC BY-NC 4.0"


def is_on_hub(source: object) -> bool:
    """Whether `source` is a Hub id, which alone can have a revision."""
    return isinstance(source, str) and source != SYNTHETIC and not Path(source).expanduser().exists()
