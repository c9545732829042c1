"""The order in which MusicXML measures are played: repeats, endings, and jumps such as D.S. al Coda."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from xml.etree.ElementTree import Element

from ..music import MAX_BARS, ScoreError

JUMPS = ("dacapo", "dalsegno", "segno", "tocoda", "coda", "fine")
# Some programs write only the words, without the `sound` element that says what they mean.
WORDS = {
    "dacapo": r"(d\. ?c\.?|da capo)( al .*)?",
    "dalsegno": r"(d\. ?s\.?|dal segno)( al .*)?",
    "tocoda": r"(to|al) coda",
    "coda": "coda",
    "fine": r"fine\.?",
}


@dataclass
class Signs:
    """The repeat signs, endings and jumps of one measure, gathered from all parts."""

    opens: bool = False
    closes: bool = False
    times: int | None = None
    ending: set[int] = field(default_factory=set)  # The passes of an ending that begins here.
    ending_stops: bool = False
    jumps: set[str] = field(default_factory=set)


def _read_passes(text: str) -> set[int]:
    """The numbers in an ending's "1", "1, 2" or "1.-3."."""
    spans = re.findall(r"([0-9]{1,2})(?:\.? ?[-\u2013] ?([0-9]{1,2}))?", text[:100])
    return {number for first, last in spans for number in range(int(first), int(last or first) + 1)}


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
        close = next((index for index in range(start, stop) if signs[index].closes), None)
        if close == following - 1 and later == first.ending:
            later = signs[following].ending = {max(first.ending) + 1}  # The bracket was copied with its number.
        leads_on = stop == following and min(later, default=0) == max(first.ending) + 1
        if close is None and leads_on and not any(sign.jumps for sign in signs[start:stop]):
            close = stop - 1
            signs[close].closes = True  # The two endings imply the repeat sign between them.
        if close is not None and (leads_on or 1 in first.ending):
            # An ending lasts until its repeat sign, wherever its bracket stops.
            for sign in signs[start:close]:
                sign.ending_stops = False


def read_signs(parts: Sequence[Sequence[Element]]) -> list[Signs]:
    signs = [Signs() for _ in range(max(map(len, parts)) + 1)]
    for measures in parts:
        for index, measure in enumerate(measures):
            own = signs[index]
            for barline in measure.findall("barline"):
                for repeat in barline.findall("repeat"):
                    if repeat.get("direction") == "forward":
                        signs[index + (barline.get("location") == "right")].opens = True
                    else:
                        closed = signs[index - (barline.get("location") == "left")]
                        times = re.search("[0-9]{1,9}", repeat.get("times", ""))
                        closed.closes, closed.times = True, int(times[0]) if times else closed.times
                for ending in barline.findall("ending"):
                    if ending.get("type") == "start":
                        own.ending |= _read_passes(ending.get("number", "")) or _read_passes(ending.text or "")
                    else:
                        own.ending_stops = True
            own.jumps |= {jump for sound in measure.iter("sound") for jump in JUMPS if sound.get(jump, "no") != "no"}
            own.jumps |= {sign for sign in ("segno", "coda") if next(measure.iter(sign), None) is not None}
            for words in measure.iter("words"):
                text = (words.text or "").strip().lower()
                own.jumps |= {jump for jump, pattern in WORDS.items() if re.fullmatch(pattern, text)}
    _mend_endings(signs[:-1])
    return signs[:-1]


def _unroll_repeats(signs: Sequence[Signs]) -> list[tuple[int, bool]]:
    """Measures in order, each with whether this is the last pass through its passage."""
    endings: list[set[int]] = []
    passes: set[int] = set()
    for sign in signs:
        passes = sign.ending or (set() if sign.opens else passes)
        endings.append(passes)
        passes = set() if sign.ending_stops or sign.closes else passes

    order: list[tuple[int, bool]] = []
    start, steps = 0, 0
    for index, sign in enumerate(signs):
        following = signs[index + 1] if index + 1 < len(signs) else None
        if following and not following.opens and not (sign.closes or endings[index]):
            continue
        if following and not following.opens and endings[index + 1]:
            continue
        passage, start = range(start, index + 1), index + 1
        times = max([signs[one].times or 2 for one in passage if signs[one].closes], default=1)
        last = max((max(endings[one]) for one in passage if endings[one]), default=1)
        times = max(times, last) if times > 1 else 1
        steps += times * len(passage)
        if steps > MAX_BARS:
            raise ScoreError(f"with its repeats it has more than the limit of {MAX_BARS:,} bars")
        for turn in range(1, times + 1):
            order += [(one, turn == times) for one in passage if times == 1 or turn in (endings[one] or {turn})]
    return order


def order_measures(signs: Sequence[Signs]) -> list[int]:
    """The measures' indices as played.

    One jump back is followed. After it, by custom, repeats are skipped and only last endings are played.
    """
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
