"""Chooses offload and the VAE's tile size from a card's free memory and from the songs that were asked for."""

from collections.abc import Sequence
from typing import NamedTuple

from ..protocol_yue2 import CONTEXT, MUSIC, SCORE

GIB = 2**30
# Numbers of values, at the release's sizes: the layers of one path, and the weights that the two paths share.
PATH_VALUES, SHARED_VALUES = 1.41e9, 0.81e9
# With offload, a phase has its own rows of the embedding and of the head on the card.
SCORE_TABLE_VALUES, MUSIC_TABLE_VALUES = 0.62e9, 0.14e9
# For each position: its keys and values in all layers, and one layer's activations.
CACHE_VALUES, ACTIVATION_VALUES = 57344, 26624
CACHE_STEP = 1024
# The last is for the libraries' workspaces, the graphs' memory and the allocator's waste.
VAE_BYTES, WORKING_BYTES = 0.5 * GIB, 0.3 * GIB
# Activations and the convolutions' workspace.
TILE_BYTES_PER_FRAME = 4 * 2**20
TILES = (512, 256, 128, 64)
OFFLOADS = ("none", "model", "sequential")
USUAL_SCORE, USUAL_FRAMES = 2200, 5400


class SongSize(NamedTuple):
    """What a request allows, in tokens. The defaults stand for a request that is not known yet."""

    prompt: int = 600
    score: int = SCORE.defaults.max_tokens
    frames: int = MUSIC.defaults.max_tokens
    least_frames: int = 0
    guided: bool = True


class MemoryPlan(NamedTuple):
    offload: str
    tile_frames: int


def count_cache_values(positions: int, rows: int) -> int:
    return rows * -(-positions // CACHE_STEP) * CACHE_STEP * CACHE_VALUES


def count_flow_values(prompt: int, frames: int) -> float:
    """The acoustic prefix of one chunk, in which each two layers share their room for the latent rows."""
    frames = min(frames, (CONTEXT - prompt) // 2)
    return (prompt + 1.5 * frames) * CACHE_VALUES + (prompt + frames) * ACTIVATION_VALUES


def estimate_resident_bytes(song: SongSize, itemsize: int, int8_paths: int) -> float:
    """The peak if the song runs to its caps. The decode cache is freed before the flow begins."""
    prompt = song.prompt + song.score
    tokens = count_cache_values(prompt + song.frames, 2 if song.guided else 1) + prompt * ACTIVATION_VALUES
    stage = max(tokens, count_flow_values(prompt, song.frames)) * itemsize
    return count_weight_bytes(itemsize, int8_paths) + max(stage, count_tile_bytes(TILES[-1])) + WORKING_BYTES


def estimate_offload_bytes(song: SongSize, itemsize: int, int8_paths: int) -> float:
    """The peak for a song of usual length. A longer one may run out, which is better than a crawl for all."""
    prompt, frames = song.prompt + min(song.score, USUAL_SCORE), max(song.least_frames, min(song.frames, USUAL_FRAMES))
    score = SCORE_TABLE_VALUES + count_cache_values(song.prompt + song.score, 1) if song.score else 0
    music = MUSIC_TABLE_VALUES + count_cache_values(prompt + song.frames, 2 if song.guided else 1)
    layers = PATH_VALUES * (1 if int8_paths == 2 else itemsize)
    return layers + max(score, music, count_flow_values(prompt, frames)) * itemsize + WORKING_BYTES / 2


def count_weight_bytes(itemsize: int, int8_paths: int) -> float:
    return int8_paths * PATH_VALUES + ((2 - int8_paths) * PATH_VALUES + SHARED_VALUES) * itemsize + VAE_BYTES


def count_tile_bytes(frames: int) -> int:
    return (frames + 32) * TILE_BYTES_PER_FRAME


def plan_memory(
    free: int, itemsize: int, int8_paths: int, offload: str | None = None, songs: Sequence[SongSize] = ()
) -> MemoryPlan:
    """The least offload with which each of `songs` fits. 8-bit weights change a song, so they are never chosen here."""
    if offload is None:
        resident = max(estimate_resident_bytes(song, itemsize, int8_paths) for song in songs or [SongSize()])
        by_stage = max(estimate_offload_bytes(song, itemsize, int8_paths) for song in songs or [SongSize(guided=False)])
        offload = "none" if free >= resident else "model" if free >= by_stage else "sequential"
    spare = free - (count_weight_bytes(itemsize, int8_paths) if offload == "none" else VAE_BYTES)
    return MemoryPlan(offload, next((tile for tile in TILES if count_tile_bytes(tile) <= spare), TILES[-1]))
