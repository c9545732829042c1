"""Puts chords on a score: a progression that was typed, or chords that fit the melody."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import cycle
from typing import NamedTuple

from ..common.errors import RequestError, warn
from .chords import place_chords, reduce_chord
from .music import WHOLE, Bar, Music, ScoreError, find_notes
from .theory import Spelling, chord_tones, fifths_of, is_minor

MAX_PROGRESSION_CHARACTERS = 200_000
# A hyphen after a root means minor, unless another chord follows it, as in "C-G-Am-F".
BETWEEN_CHORDS = re.compile(r"(?<=\s)[-\u2013](?=\s)|[-\u2013](?=[A-G])|[\s,\u2192]")
# The usual chords of a key, the tonic first: the root in fifths above the tonic, the quality, and a cost for rarity.
MAJOR_CHORDS = ((0, "", 0.0), (1, "", 0.04), (-1, "", 0.06), (3, "m", 0.12), (2, "m", 0.18), (4, "m", 0.26))
MINOR_CHORDS = (
    *((0, "m", 0.0), (-1, "m", 0.08), (1, "", 0.1), (-4, "", 0.12)),
    *((-2, "", 0.12), (-3, "", 0.14), (1, "m", 0.2)),
)
# Costs, on a scale where 1 is a whole bar of melody outside the chord.
CHANGE_INSIDE_BAR, SAME_IN_NEXT_BAR, FALLING_FIFTH, OPENING_OFF_TONIC, CLOSING_OFF_TONIC = 0.22, 0.05, -0.05, 0.15, 0.4


def _split_symbols(text: str) -> list[str]:
    return [word for word in BETWEEN_CHORDS.split(text) if word]


def parse_progression(chords: str | Sequence[str]) -> list[list[str]]:
    """The dialect's chord symbols of each bar. An empty symbol is no chord."""
    if not isinstance(chords, str | list | tuple) or not all(isinstance(one, str) for one in chords):
        raise RequestError(f"chords must be text such as 'C G Am F', or a list with one text a bar; not {chords!r:.40}")
    if sum(map(len, chords)) > MAX_PROGRESSION_CHARACTERS:
        raise ScoreError(f"the chords may have at most {MAX_PROGRESSION_CHARACTERS:,} characters")
    if isinstance(chords, str):
        chords = [bar for bar in re.split(r"[|\n]", chords) if bar.strip()] if "|" in chords else _split_symbols(chords)
    bars: list[list[str]] = []
    rewritten: dict[str, None] = {}
    for text in chords:
        if text.strip() == "%" and bars:
            bars.append(bars[-1])
            continue
        bars.append([])
        for word in _split_symbols(text) or ["N.C."]:
            word = word[0].upper() + word[1:]  # The case of a root says nothing: "a" is A major, and "am" A minor.
            symbol = reduce_chord(word)
            if symbol is None:
                raise ScoreError(f"{word!r:.30} is not a chord such as C, F#m, Bb7 or G/B")
            if not symbol and any(bars[-1]):
                raise ScoreError("a chord lasts to the end of its bar, so N.C. cannot follow one in the same bar")
            if symbol not in ("", word):
                rewritten[f"{word} as {symbol}"] = None
            bars[-1].append(symbol)
    if not bars:
        raise ScoreError("no chords are given; write them as in 'C G Am F'")
    if rewritten:
        warn(f"Score: chords rewritten: {', '.join(rewritten)[:200]}.")
    return bars


def _set_bars(music: Music, bars: Sequence[Bar]) -> Music:
    """The music with these bars, and with a unit fine enough for their chords."""
    unit = music.unit
    for bar in bars:
        while any(tick % (WHOLE // unit) for offset, _ in bar.chords for tick in (offset, bar.meter.ticks)):
            unit *= 2
    return replace(music, bars=tuple(bars), unit=unit)


def set_progression(music: Music, progression: Sequence[Sequence[str]], spans: Iterable[range]) -> Music:
    """Replace the chords in each range of bars by the progression, repeated as often as it takes."""
    bars = list(music.bars)
    for span in spans:
        if len(progression) > len(span):
            raise ScoreError(
                f"the chords fill {len(progression)} bars, and bars {span.start + 1} to {span.stop} are only "
                f"{len(span)}; chords share a bar when barlines are given, as in 'C G | Am F'"
            )
        for index, symbols in zip(span, cycle(progression)):
            beats, denominator = bars[index].meter
            if len(symbols) > beats:
                raise ScoreError(f"bar {index + 1} has {beats} beats, which is too few for {len(symbols)} chords")
            starts = [beat * WHOLE // denominator for beat in place_chords(len(symbols), beats)]
            chords = tuple((start, symbol) for start, symbol in zip(starts, symbols, strict=True) if symbol)
            bars[index] = replace(bars[index], chords=chords)
    return _set_bars(music, bars)


class Slot(NamedTuple):
    """A bar or half a bar, which gets one chord."""

    bar: int
    offset: int
    costs: dict[str, float]  # For each chord that it could have, the tonic first.


def _rate_chords(music: Music, index: int, offset: int, length: int) -> dict[str, float]:
    """How badly each usual chord of the key fits the melody in this part of a bar."""
    bar, start = music.bars[index], music.bar_starts[index] + offset
    weights = [0.0] * 12
    for voice in (music.vocal, music.ins):
        for note in find_notes(voice, start, start + length):
            # The note on the strong beat says most about the chord; later ones may only pass.
            stress = length / 3 if note.start <= start else 0
            weights[note.pitch % 12] += min(note.end, start + length) - max(note.start, start) + stress
        if any(weights):
            break
    key, costs = bar.key_at(offset), {}
    for fifths, quality, rarity in MINOR_CHORDS if is_minor(key) else MAJOR_CHORDS:
        symbol = f"{Spelling.at(fifths_of(key.removesuffix('m')) + fifths)}{quality}"
        tones = chord_tones(symbol)
        # A note a semitone below the major third or above the minor one contradicts the chord.
        wrong_third = (tones[0] + (4 if quality else 3)) % 12
        outside = sum(weights) - sum(weights[tone] for tone in tones) + weights[wrong_third]
        costs[symbol] = (outside / (sum(weights) or 1) + rarity) * length / bar.meter.ticks
    return costs


def _make_slots(music: Music, span: range) -> list[Slot]:
    slots = []
    for index in span:
        meter = music.bars[index].meter
        length = meter.ticks // 2 if meter.beats % 2 == 0 and meter.ticks >= WHOLE * 3 // 4 else meter.ticks
        slots += [Slot(index, at, _rate_chords(music, index, at, length)) for at in range(0, meter.ticks, length)]
    closing = CLOSING_OFF_TONIC if span.stop == len(music.bars) else 0.0
    for slot, cost in ((slots[0], OPENING_OFF_TONIC), (slots[-1], closing)):
        for symbol in list(slot.costs)[1:]:
            slot.costs[symbol] += cost
    return slots


def _rate_step(before: str, symbol: str, inside_bar: bool) -> float:
    if before == symbol:
        return 0.0 if inside_bar else SAME_IN_NEXT_BAR
    falls = bool(before) and (chord_tones(before)[0] - chord_tones(symbol)[0]) % 12 == 7
    return (CHANGE_INSIDE_BAR if inside_bar else 0.0) + (FALLING_FIFTH if falls else 0.0)


def _choose_chords(slots: Sequence[Slot]) -> list[str]:
    """One chord for each slot, by the Viterbi algorithm."""
    totals, origins = {"": 0.0}, []
    for slot in slots:
        best = {
            symbol: min((total + _rate_step(last, symbol, slot.offset > 0), last) for last, total in totals.items())
            for symbol in slot.costs
        }
        totals = {symbol: total + slot.costs[symbol] for symbol, (total, _) in best.items()}
        origins.append({symbol: last for symbol, (_, last) in best.items()})
    chain = [min(totals, key=totals.__getitem__)]
    for origin in reversed(origins[1:]):
        chain.append(origin[chain[-1]])
    return chain[::-1]


def harmonize(music: Music, spans: Iterable[range]) -> Music:
    """Give triads of the key to the bars in these ranges that have no chords."""
    if not music.vocal and not music.ins:
        raise ScoreError("the score has no notes to find chords for; give the chords yourself")
    bars = list(music.bars)
    for span in spans:
        slots = _make_slots(music, span)
        for slot, symbol in zip(slots, _choose_chords(slots), strict=True):
            bar = bars[slot.bar]
            if not music.bars[slot.bar].chords and symbol not in dict(bar.chords).values():
                bars[slot.bar] = replace(bar, chords=(*bar.chords, (slot.offset, symbol)))
    if tuple(bars) == music.bars:
        warn("Score: these bars have chords already. To find new ones, strip the chords first.")
    return _set_bars(music, bars)
