"""Chooses offload and tile size from a card's free memory. The sizes are computed, for a song of 360 s."""

from typing import NamedTuple

GIB = 2**30
# The layers of one path; the embedding and the head; the cache and the acoustic prefix. Values, not bytes.
HALF, TABLES, CACHE, PREFIX = 1.41e9, 0.81e9, 0.7e9, 1.2e9
VAE_BYTES, WORKING_BYTES = 0.5 * GIB, 0.6 * GIB
# Activations and the convolutions' workspace.
TILE_BYTES_PER_FRAME = 4 * 2**20
TILES = (512, 256, 128, 64)
OFFLOADS = ("none", "model", "sequential")


class MemoryPlan(NamedTuple):
    offload: str
    tile_frames: int


def plan_memory(free: int, itemsize: int, int8_paths: int, offload: str | None = None) -> MemoryPlan:
    """8-bit weights change the song, so they are never chosen here."""
    resident = int8_paths * HALF + ((2 - int8_paths) * HALF + TABLES + CACHE) * itemsize + VAE_BYTES
    half = HALF * (1 if int8_paths == 2 else itemsize)
    if offload is None:
        # Between the two, a long song may run out: better an error that names the option than a crawl for all.
        fits_by_stage = free >= half + 0.65 * PREFIX * itemsize + WORKING_BYTES / 2
        offload = (
            "none" if free >= resident + PREFIX * itemsize + WORKING_BYTES else OFFLOADS[1 if fits_by_stage else 2]
        )
    spare = free - (resident if offload == "none" else VAE_BYTES)
    return MemoryPlan(offload, next((tile for tile in TILES if (tile + 32) * TILE_BYTES_PER_FRAME <= spare), TILES[-1]))


def advice(offload: str | None, int8: str | None) -> str:
    """What to try after running out of memory on a card."""
    if offload in (None, "none"):
        return "try --offload model"
    if offload == "model":
        return "try --offload sequential" + (", or --int8 both for a new song" if int8 != "both" else "")
    return "try a smaller --tile-frames, or a shorter song"
