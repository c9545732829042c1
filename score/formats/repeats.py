"""The order in which measures are played: repeats, endings, and jumps such as D.S. al Coda."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from ..music import MAX_BARS, check_count


@dataclass
class Signs:
    """The repeat signs, endings and jumps of one measure."""

    opens: bool = False
    times: int = 0  # How often the passage is played, if a repeat sign closes it here.
    ending: set[int] = field(default_factory=set)  # The passes of an ending that begins here.
    ending_stops: bool = False
    jumps: set[str] = field(default_factory=set)  # Under MusicXML's names, such as "dacapo".


def _mend_endings(signs: Sequence[Signs]) -> None:
    """Read the brackets of endings as a player does, since many are drawn loosely."""
    starts = [index for index, sign in enumerate(signs) if sign.ending]
    for start, following in pairwise([*starts, len(signs)]):
        first, later = signs[start], signs[following].ending if following < len(signs) else set()
        if first.opens and 1 not in first.ending:
            first.ending = set()  # A last ending that begins the next repeat belongs to every pass of that one.
        if not first.ending:
            continue
        stop = next((index for index in range(start + 1, following) if signs[index].opens), following)
        close = next((index for index in range(start, stop) if signs[index].times), None)
        if close == following - 1 and later == first.ending:
            later = signs[following].ending = {max(first.ending) + 1}  # The bracket was copied with its number.
        leads_on = stop == following and min(later, default=0) == max(first.ending) + 1
        if close is None and leads_on and not any(sign.jumps for sign in signs[start:stop]):
            close = stop - 1
            signs[close].times = 2  # The two endings imply the repeat sign between them.
        if close is not None and (leads_on or 1 in first.ending):
            # An ending lasts until its repeat sign, wherever its bracket stops.
            for sign in signs[start:close]:
                sign.ending_stops = False


def _unroll_repeats(signs: Sequence[Signs]) -> list[tuple[int, bool]]:
    """Measures in order, each with whether this is the last pass through its passage."""
    endings: list[set[int]] = []
    passes: set[int] = set()
    for sign in signs:
        passes = sign.ending or (set() if sign.opens else passes)
        endings.append(passes)
        passes = set() if sign.ending_stops or sign.times else passes

    order: list[tuple[int, bool]] = []
    start, steps = 0, 0
    for index, sign in enumerate(signs):
        following = signs[index + 1] if index + 1 < len(signs) else None
        if following and not following.opens and not (sign.times or endings[index]):
            continue
        if following and not following.opens and endings[index + 1]:
            continue
        passage, start = range(start, index + 1), index + 1
        times = max(signs[one].times for one in passage)
        last = max((max(endings[one]) for one in passage if endings[one]), default=1)
        times = max(times, last) if times > 1 else 1
        steps += times * len(passage)
        check_count(steps, MAX_BARS, "bars when it is unrolled")
        for turn in range(1, times + 1):
            order += [(one, turn == times) for one in passage if times == 1 or turn in (endings[one] or {turn})]
    return order


def order_measures(signs: Sequence[Signs]) -> list[int]:
    """The measures' indices as played.

    One jump back is followed. After it, by custom, repeats are skipped and only last endings are played.
    """
    _mend_endings(signs)
    order = _unroll_repeats(signs)
    played, once = [index for index, _ in order], [index for index, last in order if last]

    def find(*jumps: str) -> list[int]:
        return [index for index, sign in enumerate(signs) if sign.jumps.intersection(jumps)]

    back = next((index for index in find("dacapo", "dalsegno") if index in played), None)
    if back is None:
        return played
    target = next(iter(find("segno")), 0) if "dalsegno" in signs[back].jumps else 0
    coda = next((index for index in find("coda") if index > back), back + 1)
    # The coda sign itself may stand for "to coda".
    exits = find("tocoda", "fine") or find("coda")
    leave = next((index for index in exits if target <= index <= back), back)
    first = played[: len(played) - played[::-1].index(back)]
    again = [index for index in once if target <= index <= leave]
    return first + again + ([] if "fine" in signs[leave].jumps else [index for index in played if index >= coda])
