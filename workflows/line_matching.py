"""Finds which heard words belong to which line of the lyrics.

Plain edit distance will not do: it spreads a dropped line over its neighbours' words, and splits a line between two
choruses. Here a whole line may be left out, and anything may be heard between lines, at no cost.
"""

from typing import NamedTuple

import numpy as np

from ..common.errors import RequestError

# An equal word earns 1, and a similar one less, down to -WRONG. A missing or an extra word costs MISS.
WRONG, MISS = 0.25, 0.3
SIMILAR = 50  # Percent; earns nothing.
# What a line must earn for each of its words: in its place, and when it is sung again or out of order.
IN_PLACE, ELSEWHERE = 0.1, 0.5
MAX_PAIRS = 50_000_000


class Match(NamedTuple):
    line: int
    first: int  # Indices of heard words.
    last: int
    is_in_place: bool = True  # False for a line that is sung again, or out of order.


def _match_in_order(lines: list[list[str]], heard: list[str], needed: float) -> list[Match]:
    from rapidfuzz import fuzz, process

    slope = MISS * np.arange(len(heard) + 1)
    columns = np.arange(len(heard) + 1)
    best = np.zeros(len(heard) + 1)  # The score of the lines so far, by the number of heard words used.
    history = []
    for line in lines:
        gains = np.maximum((process.cdist(line, heard, scorer=fuzz.ratio) - SIMILAR) / (100 - SIMILAR), -WRONG)
        # One word alone, such as "you", is no evidence of a line out of its place.
        score, first = best - max(needed * len(line), 3 * (needed - IN_PLACE)), columns
        for gain in gains:
            paired, missed = np.r_[-np.inf, score[:-1] + gain], score - MISS
            score, first = np.maximum(paired, missed), np.where(paired >= missed, np.r_[0, first[:-1]], first)
            source = _locate_maxima(score + slope)
            score, first = score[source] - slope + slope[source], first[source]
        sung = score > best + 1e-6
        score = np.where(sung, score, best)
        end = _locate_maxima(score)
        best = score[end]
        history.append((end, np.where(sung, first, -1)))
    matches, at = [], len(heard)
    for number, (end, first) in reversed(list(enumerate(history))):
        at = int(end[at])
        if first[at] >= 0:
            matches.append(Match(number, int(first[at]), at - 1))
            at = int(first[at])
    return matches[::-1]


def _locate_maxima(values: np.ndarray) -> np.ndarray:
    """For each index, where the largest value up to it first occurs."""
    rises = values > np.r_[-np.inf, np.maximum.accumulate(values)[:-1]] + 1e-6
    return np.maximum.accumulate(np.where(rises, np.arange(len(values)), 0))


def warp(gains: np.ndarray) -> list[int]:
    """Where each row ends, if the columns are dealt out to the rows in order so that their gains add up to the most."""
    totals = np.pad(gains.cumsum(1), ((0, 0), (1, 0)))
    best, starts = totals[0], []
    for total in totals[1:]:
        starts.append(_locate_maxima(best - total))
        best = (best - total)[starts[-1]] + total
    ends = [gains.shape[1]]
    for start in reversed(starts):
        ends.append(int(start[ends[-1]]))
    return ends[::-1]


def match_lines(lines: list[list[str]], heard: list[str]) -> list[Match]:
    """In the order in which they were sung. A line that is sung more often than it is written occurs more often."""
    if sum(map(len, lines)) * len(heard) > MAX_PAIRS:
        raise RequestError("the lyrics and the recording have too many words to align; split them into songs")
    matches: list[Match] = []
    gaps = [(0, len(heard), IN_PLACE)]
    while gaps:
        start, stop, needed = gaps.pop()
        if start < stop and (found := _match_in_order(lines, heard[start:stop], needed)):
            found = [Match(line, first + start, last + start, needed == IN_PLACE) for line, first, last, _ in found]
            matches += found
            edges = zip([start, *(one.last + 1 for one in found)], [*(one.first for one in found), stop], strict=True)
            gaps += [(left, right, ELSEWHERE) for left, right in edges]
    return sorted(matches, key=lambda match: match.first)
