"""Whisper can get stuck, and write one phrase until it runs out of tokens. This stops such a loop and takes it out."""

from collections.abc import Hashable, Sequence
from itertools import groupby

import torch
from transformers import LogitsProcessor

# Songs repeat a line four times, and a syllable a dozen times. A loop goes on for longer.
LOOP_COPIES, LOOP_WORDS, LOOP_TOKENS = 6, 16, 64
LONGEST_PHRASE = 80
SKIPPED_FRAMES = 400  # 8 s, from the start of the segment in which the loop began.


def find_loops(items: Sequence[Hashable], least: int = LOOP_WORDS) -> set[int]:
    """The indices of all but the first copy of each phrase that is repeated for at least `least` items."""
    found: set[int] = set()
    for period in range(1, min(LONGEST_PHRASE, len(items) // LOOP_COPIES) + 1):
        copies = {at: items[at] == items[at - period] for at in range(period, len(items))}
        for is_copy, group in groupby(copies, copies.__getitem__):
            if is_copy and len(run := list(group)) + period >= max(least, LOOP_COPIES * period):
                found.update(run)
    return found


def drop_loops(units: list[str]) -> list[str]:
    looped = find_loops(units)
    return [unit for at, unit in enumerate(units) if at not in looped]


class LoopStopper(LogitsProcessor):
    """Ends a window's text once it loops, with the two timestamps that tell Whisper where to listen again.

    Without them it would pass over the rest of the window, and miss whatever is sung there.
    """

    def __init__(self, end_token: int, first_timestamp: int) -> None:
        self.end_token, self.first_timestamp = end_token, first_timestamp  # Text comes before both.

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        for row, ids in enumerate(input_ids.tolist()):
            places = [at for at, token in enumerate(ids) if token < self.end_token]
            if looped := find_loops([ids[at] for at in places], LOOP_TOKENS):
                began = max([self.first_timestamp, *ids[: places[min(looped)]]])
                timestamp = min(began + SKIPPED_FRAMES, scores.shape[1] - 1)
                scores[row] = -torch.inf
                scores[row, timestamp if len(ids) - places[-1] <= 2 else self.end_token] = 0
        return scores
