"""Reduces an imported piece to what the model's dialect can hold, and reports what was lost."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import NamedTuple

from ...common.errors import RequestError
from ...lyrics.headings import read_label
from ..chords import reduce_chord
from ..edits import VOCAL_RANGE, middle_pitch
from ..guessing import correct_key, guess_bar, guess_key
from ..music import DENOMINATORS, MAX_BARS, MAX_BPM, MAX_NOTES, WHOLE, Bar, Meter, Music, Note, ScoreError, check_count
from ..reader import Reading
from ..theory import transpose_key
from .imported_words import attach_words

COMMON_TIME = Meter(4, 4)
DEFAULT_BPM = 120
MELODY_WORDS = ("melod", "vocal", "voice", "vox", "voix", "sing", "soprano", "gesang", "canto", "旋律", "人声")
BACKING_WORDS = ("back", "bass", "harmon", "chord", "accomp")
REHEARSAL_LETTERS = {"A": "verse", "B": "chorus", "C": "bridge"}
Words = list[tuple[Fraction, str]]  # Syllables in order, with their times.


class ImportedNote(NamedTuple):
    """One sounding note, with its ties joined."""

    start: Fraction
    length: Fraction
    pitch: int  # MIDI, at concert pitch.


@dataclass
class Part:
    name: str  # May be empty.
    tones: list[ImportedNote] = field(default_factory=list)  # In any order; they may overlap.
    has_words: bool = False  # A part with words is probably the melody.
    verses: list[Words] = field(default_factory=list)  # As in `Music`.


@dataclass
class ImportedScore:
    """A piece as played: repeats unrolled, no percussion or grace notes. Times are in WHOLE notes from its start.

    Events are (time, value), in any order. Of two meters, keys, tempos or chords at one time the later wins.
    """

    parts: list[Part] = field(default_factory=list)
    # (beats, denominator). Each begins a bar, and so cuts short the bar before: restate the meter after an odd bar.
    meters: list[tuple[Fraction, tuple[int, int]]] = field(default_factory=list)
    # As theory.key_with or chords.choose_key names them. With none, the key is guessed from the notes.
    keys: list[tuple[Fraction, str]] = field(default_factory=list)
    keys_are_signatures: bool = False  # The format's keys often have the wrong mode, or are a program's default.
    tempos: list[tuple[Fraction, Fraction]] = field(default_factory=list)  # Quarter notes a minute.
    # Free text, such as "Cadd9/E". A chord lasts until the next; "N.C." ends it.
    chords: list[tuple[Fraction, str]] = field(default_factory=list)
    markers: list[tuple[Fraction, str]] = field(default_factory=list)  # Free text, such as "Verse 2".
    loose_lyrics: str = ""
    pickup: Fraction = Fraction(0)  # The length of an incomplete first bar, which begins at time 0.
    end: Fraction = Fraction(0)  # Where the piece ends, if that is after its last note.
    # Only a file that we wrote states its unit. Its labels, keys and octave are then kept as they are.
    unit: int | None = None
    losses: list[str] = field(default_factory=list)  # Short lower-case phrases without a full stop.


def join_names(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    shown = ", ".join(distinct[:24])
    return f"{shown} and {len(distinct) - 24} more" if len(distinct) > 24 else shown


def meter_for(length: Fraction, denominator: int) -> Meter | None:
    """The meter of a bar of this many whole notes, in beats of 1/denominator if they fit."""
    for one in (*(one for one in DENOMINATORS if one >= denominator), *reversed(DENOMINATORS)):
        if (beats := length * one).denominator == 1 and 1 <= beats <= 32:
            return Meter(int(beats), one)
    return None


def _name_track(parts: Sequence[Part], index: int) -> str:
    return f"{index + 1} {parts[index].name[:40]!r}" if parts[index].name else str(index + 1)


def find_track(parts: Sequence[Part], track: int | str) -> int:
    if isinstance(track, bool) or not isinstance(track, int | str):
        raise RequestError(f"track must be a number from 1 or a name, not {type(track).__name__}")
    wanted = str(track).strip().casefold()
    found = [index for index in range(len(parts)) if str(index + 1) == wanted]
    found = found or [index for index, part in enumerate(parts) if part.name.strip().casefold() == wanted]
    if len(found) != 1:
        tracks = join_names(_name_track(parts, index) for index in range(len(parts)))
        problem = "more than one track is named" if found else "there is no track"
        raise ScoreError(f"{problem} {track!r:.40}; the tracks are {tracks}")
    return found[0]


def _rank_melody(part: Part, most_attacks: int) -> tuple[bool, bool, float]:
    """A sort key that is highest for the part most likely to be the melody."""
    name, attacks = part.name.casefold(), len({tone.start for tone in part.tones})
    named = any(word in name for word in MELODY_WORDS) and not any(word in name for word in BACKING_WORDS)
    # A melody is a single line, lies high without being shrill, and is there for much of the piece.
    height = min(sum(tone.pitch for tone in part.tones) / len(part.tones), 76) / 12
    return part.has_words, named, attacks / len(part.tones) + height + 2 * min(4 * attacks / most_attacks, 1)


def _choose_voices(parts: Sequence[Part], track: int | str | None, report: list[str]) -> tuple[Part, Part]:
    """Choose the sung line and the instrumental line."""
    names = [part.name.strip().casefold().removesuffix(" melody") for part in parts]
    vocal, ins = (names.index(name) if name in names else None for name in ("vocal", "ins"))
    others = [index for index, part in enumerate(parts) if part.tones and index != ins]
    if track is not None:
        vocal = find_track(parts, track)
        if not parts[vocal].tones:
            raise ScoreError(f"track {_name_track(parts, vocal)} has no notes")
    elif others and (vocal is None or (ins is None and vocal not in others)):
        most_attacks = max(len({tone.start for tone in parts[index].tones}) for index in others)
        vocal = max(others, key=lambda index: _rank_melody(parts[index], most_attacks))
        if len(others) > 1:
            report.append(f"track {_name_track(parts, vocal)} is taken as the melody; give another track if it is not")
    if left_out := [_name_track(parts, index) for index in others if index != vocal]:
        report.append(f"tracks left out: {join_names(left_out)}")
    return Part("") if vocal is None else parts[vocal], Part("") if ins is None or ins == vocal else parts[ins]


def _choose_unit(imported: ImportedScore, voices: Sequence[Sequence[ImportedNote]], denominator: int) -> int:
    """The grid to round the notes to, as the n of 1/n of a whole note."""
    tones = [tone for voice in voices for tone in voice]
    grids = {time.denominator for tone in tones for time in (tone.start, tone.length)}
    if imported.unit and all(imported.unit % grid == 0 for grid in grids):
        return imported.unit
    usual = max(4 * denominator, 16)
    if all(32 % grid == 0 for grid in grids):
        return max(usual, *grids, 1)
    # Played notes miss every grid a little, which is no reason for a finer one. Triplets and fast runs are.
    starts = [tone.start.denominator for tone in tones]
    written = sum(96 % grid == 0 for grid in starts) >= 0.9 * len(starts)
    finer = written and any(96 % grid == 0 and 16 % grid for grid in starts)
    crowded = any(
        after - before >= Fraction(1, 40) and round(before * 16) == round(after * 16)
        for voice in voices
        for before, after in pairwise(sorted(tone.start for tone in voice))
    )
    return max(usual, 32) if finer or crowded else usual


def _keep_top_line(tones: Sequence[ImportedNote], ticks: Callable[[Fraction], int], step: int) -> list[Note]:
    """Keep the highest note at each time. A note shorter than `step` stays only if no longer one begins with it."""
    rounded = [(ticks(tone.start), ticks(tone.start + tone.length), tone.pitch) for tone in tones]
    notes: list[Note] = []
    for start, end, pitch in sorted(rounded, key=lambda one: (one[0], one[0] == one[1], -one[2], -one[1])):
        if notes and start < (held := notes[-1]).end:
            if start == held.start or (pitch < held.pitch and end <= held.end):
                continue
            notes[-1] = held._replace(length=start - held.start)
        notes.append(Note(start, max(end - start, step), pitch))
    return notes


def _fit_vocal_range(notes: list[Note], report: list[str]) -> list[Note]:
    """Move the melody by whole octaves into the range in which the model writes a voice."""
    middle = middle_pitch(notes) if notes else VOCAL_RANGE[0]
    octaves = min(range(-6, 7), key=lambda one: (middle + 12 * one not in VOCAL_RANGE, abs(one)))
    if not octaves or not all(0 <= note.pitch + 12 * octaves <= 127 for note in notes):
        return notes
    way = f"{'up' if octaves > 0 else 'down'} {abs(octaves)} octave{'s' if abs(octaves) > 1 else ''}"
    report.append(f"the melody is moved {way}, to where the model writes a voice")
    return [note._replace(pitch=note.pitch + 12 * octaves) for note in notes]


def _reduce_meters(imported: ImportedScore, report: list[str]) -> dict[Fraction, Meter]:
    meters, refused = {Fraction(0): COMMON_TIME}, []
    for time, (beats, denominator) in sorted(imported.meters, key=lambda event: event[0]):
        meter = meter_for(Fraction(beats, denominator), denominator) if denominator > 0 else None
        if meter is None:
            refused.append(f"{beats}/{denominator}"[:12])
        meters[time] = meter or COMMON_TIME
    if refused:
        report.append(f"meters written as 4/4: {join_names(refused)}")
    return meters


def _lay_out_bars(changes: dict[int, Meter], end: int) -> list[Meter]:
    """The meter of each bar up to the tick `end`. A bar that a change cuts short gets a meter of its own."""
    bars: list[Meter] = []
    for start, stop in pairwise([*(time for time in changes if time < end), end]):
        meter = changes[start]
        count, rest = divmod(stop - start, meter.ticks)
        check_count(len(bars) + count, MAX_BARS, "bars")
        bars += [meter] * count
        if rest and stop == end:
            bars.append(meter)
        elif rest:
            odd = meter_for(Fraction(rest, WHOLE), meter.denominator)
            pieces = [Fraction(rest // WHOLE), Fraction(rest % WHOLE, WHOLE)]
            bars += [odd] if odd else filter(None, (meter_for(piece, 4) for piece in pieces))
    return bars


def _reduce_tempos(tempos: Sequence[tuple[Fraction, Fraction]], end: Fraction, report: list[str]) -> int:
    """The one tempo at which the piece keeps its length."""
    changes = dict(sorted((one for one in tempos if one[1] > 0 and one[0] < end), key=lambda event: event[0]))
    if not changes:
        report.append(f"no tempo is given, so it is {DEFAULT_BPM} bpm")
        return DEFAULT_BPM
    spans = pairwise([Fraction(0), *list(changes)[1:], end])
    # In floats: a sum of thousands of fractions grows without bound.
    minutes = sum(float((stop - start) / bpm) for (start, stop), bpm in zip(spans, changes.values(), strict=True))
    exact = float(end) / minutes
    bpm = min(max(round(exact), 1), MAX_BPM)
    if len(set(changes.values())) > 1:
        report.append(f"tempo changes are evened out to {bpm} bpm, which keeps the length")
    elif abs(exact - bpm) > 0.05:
        report.append(f"the tempo of {exact:.1f} bpm becomes {bpm}")
    return bpm


def _reduce_keys(
    imported: ImportedScore, stated: dict[int, str], notes: Sequence[Note], chords: dict[int, str], report: list[str]
) -> dict[int, str]:
    """The keys of a file that another program wrote, by tick, in the model's spelling. `notes` are in order."""
    symbols = [(time, symbol) for time, symbol in chords.items() if symbol]
    if not stated:
        key = guess_key(notes, [symbol for _, symbol in symbols])
        report.append(f"no key is given; the {'notes' if notes else 'chords'} suggest {key}")
        return {0: key}
    if respelled := [f"{key} as {usual}" for key in stated.values() if (usual := transpose_key(key, 0)) != key]:
        report.append(f"keys are spelled as the model spells them: {join_names(respelled)}")
    keys = _keep_changes(
        {time: transpose_key(key, 0) for time, key in {0: next(iter(stated.values())), **stated}.items()}
    )
    corrected = []
    for start, stop in pairwise([*keys, math.inf] if imported.keys_are_signatures else []):
        own_notes = notes[bisect_left(notes, (start,)) : bisect_left(notes, (stop,))]
        own_chords = [symbol for _, symbol in symbols[bisect_left(symbols, (start,)) : bisect_left(symbols, (stop,))]]
        key = correct_key(keys[int(start)], own_notes, own_chords, may_be_default=len(keys) == 1)
        if key != keys[int(start)]:
            corrected.append(f"{key}, not {keys[int(start)]} as the file says")
            keys[int(start)] = key
    if corrected:
        report.append(f"the key is taken from the notes: {join_names(corrected)}")
    return _keep_changes(keys)


def _keep_changes(keys: dict[int, str]) -> dict[int, str]:
    return {time: key for (_, before), (time, key) in pairwise([(0, ""), *keys.items()]) if key != before}


def _guess_meter(imported: ImportedScore, end: Fraction, report: list[str]) -> ImportedScore:
    """Guess the bars of a piece that is mostly in bars of one beat, which is how some programs say "unknown"."""
    meters = sorted(dict(imported.meters).items())
    spans = ((meter, min(stop, end) - min(start, end)) for (start, meter), (stop, _) in pairwise([*meters, (end, ())]))
    single = [(meter, length) for meter, length in spans if meter[:1] == (1,) and Fraction(*meter) <= Fraction(1, 4)]
    if end < 1 or sum(length for _, length in single) <= end / 2:
        return imported
    tones = (tone for part in imported.parts for tone in part.tones)
    notes = (Note(round(tone.start * WHOLE), round(tone.length * WHOLE), tone.pitch) for tone in tones)
    beats, upbeat = guess_bar(notes, (round(time * WHOLE) for time, _ in imported.chords))
    report.append(f"the file's meter of 1/{single[0][0][-1]} marks only the beats; the notes suggest {beats}/4")
    return replace(imported, meters=[(Fraction(0), (beats, 4))], pickup=Fraction(upbeat, 4))


def _reduce_chords(events: Iterable[tuple[int, str]], report: list[str]) -> dict[int, str]:
    """The dialect's chord symbols by tick. An empty symbol ends the chord before it."""
    chords, changed, unknown = {}, [], []
    for time, text in events:
        symbol = reduce_chord(text.strip())
        if symbol is None:
            unknown.append(f"{text[:24]!r}")
            continue
        chords[time] = symbol
        if symbol not in ("", text.strip()):
            changed.append(f"{text.strip()} as {symbol}")
    if changed:
        report.append(f"chords rewritten: {join_names(changed)}")
    if unknown:
        report.append(f"chords not understood, and left out: {join_names(unknown)}")
    return chords


def _reduce_markers(
    events: Sequence[tuple[int, str]], starts: Sequence[int], as_given: bool, report: list[str]
) -> dict[int, list[str]]:
    """The section labels by bar index. With `as_given`, the markers' text is taken as it is."""
    labels: dict[int, list[str]] = {}
    letters = {} if any(read_label(text) for _, text in events) else REHEARSAL_LETTERS
    unknown, guessed, last = [], [], None
    for time, text in events:
        index = bisect_right(starts, time) - 1
        if index == len(starts) - 1:
            continue
        index = min(index + (2 * time >= starts[index] + starts[index + 1]), len(starts) - 2)
        label = text if as_given and text.isprintable() else read_label(text) or letters.get(text.strip())
        if label is None:
            unknown.append(f"{text[:24]!r}")
        elif as_given or label != last:
            labels[index] = [*labels.get(index, ()), label][-8:] if as_given else [label]
            if not as_given and text.strip() in letters:
                guessed.append(f"{text.strip()} as {label}")
            last = label
    if guessed:
        report.append(f"lettered parts are named by guess: {join_names(guessed)}")
    if unknown:
        report.append(f"markers that name no known section are left out: {join_names(unknown)}")
    return labels


def _group_by_bar(changes: dict[int, str], starts: Sequence[int]) -> Iterable[dict[int, str]]:
    """For each bar, the value in force at its start and the changes within it, by offset."""
    times = list(changes)
    for start, stop in pairwise(starts):
        first = bisect_right(times, start)
        within = {time - start: changes[time] for time in times[first : bisect_left(times, stop)]}
        yield {0: changes[times[first - 1]] if first else "", **within}


def reduce(imported: ImportedScore, track: int | str | None = None) -> Reading:
    """The music, and a report of what was lost or chosen. `track` is the melody's number from 1, or its name."""
    report, ours = list(dict.fromkeys(imported.losses)), imported.unit is not None
    melody, instrument = _choose_voices(imported.parts, track, report)
    voices = melody.tones, instrument.tones
    check_count(sum(map(len, voices)), MAX_NOTES, "notes")
    if not all(0 <= tone.pitch <= 127 for voice in voices for tone in voice):
        raise ScoreError("a note is outside the MIDI range")
    end = max([imported.end, *(tone.start + tone.length for voice in voices for tone in voice)])
    if not any(voices):
        # A chord sheet lasts into the bar of its last chord.
        chord_times = [time for time, text in imported.chords if reduce_chord(text.strip())]
        has_our_voices = any(part.name.strip().casefold().removesuffix(" melody") == "ins" for part in imported.parts)
        end = max([end, *(time + Fraction(1, 16) for time in chord_times if time >= end)])
        if end <= 0 or not (chord_times or has_our_voices):
            raise ScoreError("there are no pitched notes")
    check_count(end // 32, MAX_BARS, "bars")  # No bar is longer than 32 whole notes.
    imported = imported if ours else _guess_meter(imported, end, report)
    meters = _reduce_meters(imported, report)
    padding = -imported.pickup % Fraction(*meters[Fraction(0)])
    unit = _choose_unit(imported, voices, max(meter.denominator for time, meter in meters.items() if time < end))
    unit = max(unit, min(padding.denominator, 32) if 32 % padding.denominator == 0 else 1)

    def ticks(time: Fraction, grid: int = 0) -> int:
        """Rounded half up, so that equal lengths stay equal."""
        grid, time = grid or unit, max(time + padding, Fraction(0))
        return (2 * time.numerator * grid + time.denominator) // (2 * time.denominator) * (WHOLE // grid)

    def to_ticks(events: Sequence[tuple[Fraction, str]], from_start: bool) -> list[tuple[int, str]]:
        ordered = sorted(events, key=lambda event: event[0])
        return [(0 if from_start and time <= 0 else ticks(time), value) for time, value in ordered]

    vocal, ins = (_keep_top_line(voice, ticks, WHOLE // unit) for voice in voices)
    if dropped := sum(map(len, voices)) - len(vocal) - len(ins):
        report.append(f"only the top line is kept; notes under others or too short to write: {dropped}")
    edges = (((tone.start + padding) * unit, tone.length * unit) for voice in voices for tone in voice)
    if moved := sum(start.denominator > 1 or length.denominator > 1 for start, length in edges):
        report.append(f"notes rounded to the nearest 1/{unit}: {moved}")
    vocal = vocal if ours else _fit_vocal_range(vocal, report)

    changes = {ticks(time, 32) if time > 0 else 0: meter for time, meter in meters.items()}
    bar_meters = _lay_out_bars(changes, max(1, ticks(end), *(note.end for note in vocal[-1:] + ins[-1:])))
    starts = list(accumulate((meter.ticks for meter in bar_meters), initial=0))
    keys, chords = dict(to_ticks(imported.keys, True)), _reduce_chords(to_ticks(imported.chords, False), report)
    if ours and keys:
        keys = {0: next(iter(keys.values())), **keys}
    else:
        keys = _reduce_keys(imported, keys, vocal or ins, chords, report)
    labels = _reduce_markers(to_ticks(imported.markers, True), starts, ours, report)
    bars = []
    columns = zip(bar_meters, _group_by_bar(keys, starts), _group_by_bar(chords, starts), strict=True)
    for index, (meter, own_keys, own_chords) in enumerate(columns):
        symbols = tuple(chord for chord in own_chords.items() if chord[1])
        bars.append(Bar(meter, own_keys.pop(0), tuple(labels.get(index, ())), symbols, tuple(own_keys.items())))
    finest = max(meter.denominator for meter in bar_meters)
    unit = max(unit, finest) if ours else max(unit, 4 * finest)
    music = Music(_reduce_tempos(imported.tempos, end, report), unit, tuple(bars), tuple(vocal), tuple(ins))
    is_guessed = bool(labels) and not ours and not any(read_label(text) for _, text in imported.markers)
    # In a hymn, the words often stand under another part than the melody.
    verses = melody.verses or max(
        (part.verses for part in imported.parts), key=lambda own: sum(map(len, own)), default=[]
    )
    music = attach_words(music, [to_ticks(verse, False) for verse in verses], imported.loose_lyrics, melody.has_words)
    return Reading(replace(music, has_guessed_labels=is_guessed), None, tuple(report))
