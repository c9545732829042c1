"""Reads and writes standard MIDI files. Sections are markers, and chord symbols are text events."""

import io
import math
import re
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from itertools import accumulate
from typing import TYPE_CHECKING

from ...common.extras import require
from ..chords import NO_CHORD, reduce_chord
from ..music import MAX_BARS, QUARTER, VOICES, Music, ScoreError, check_count
from ..words import get_ending
from .imported_words import read_midi_words
from .reduction import ImportedNote, ImportedScore, Part, Words

if TYPE_CHECKING:
    from mido import MetaMessage, MidiFile, MidiTrack

MAX_BYTES = 2 * 2**20  # A dense arrangement of a song has about 100 kB.
CUT_OFF = "it is a damaged MIDI file: it is cut off"
DRUM_CHANNEL = 9
SCALE = 3  # MIDI ticks in one of ours, so that triplets can be added in an editor.
MICROSECONDS = 60_000_000  # In a minute.
MAX_TEMPO = 2**24 - 1  # In microseconds for a quarter note.
MAX_DELTA = 2**28 - 1
PROGRAMS = (53, 0)  # General MIDI's voice and piano.
UNIT_NOTE = "YuE2 score, L:1/"
UNITS = {f"{UNIT_NOTE}{2**power}": 2**power for power in range(11)}
KEY_SIGNATURE, SEQUENCER_SPECIFIC = 0x59, 0x7F
# The meta events that are read, with their least lengths: text, name, lyric, marker, end, tempo, meter and key.
META_LENGTHS = {0x01: 0, 0x03: 0, 0x05: 0, 0x06: 0, 0x2F: 0, 0x51: 3, 0x58: 4, KEY_SIGNATURE: 2}
DATA_BYTES = {status: 1 if 0xC0 <= status < 0xE0 else 2 for status in range(0x80, 0xF0)} | {0xF1: 1, 0xF2: 2, 0xF3: 1}
LINE_ENDS = {"\n": "\r", "\n\n": "\n"}  # As the standard ends a line and a stanza of lyrics.


def _decode_text(text: str) -> str:
    """MIDI names no encoding. mido takes text as Latin-1, and most programs now write UTF-8."""
    with suppress(UnicodeError):
        text = text.encode("latin-1").decode()
    return text.strip("\0")


def _read_number(data: bytearray, at: int) -> tuple[int, int]:
    """A number of variable length, and the index after it."""
    number = 0
    while data[at] >= 0x80:
        number, at = (number << 7 | data[at] & 0x7F) & MAX_DELTA, at + 1
    return number << 7 | data[at], at + 1


def _hide_odd_events(chunk: bytes, losses: list[str]) -> bytes:
    """A track in which each meta event that we cannot use is one of a sequencer's own, which mido passes over.

    mido loses the time of an event whose type it does not know, and refuses the file for an impossible value.
    """
    data, at, status = bytearray(chunk), 8, 0
    with suppress(IndexError):  # mido reports a track that is cut off.
        while at < len(data):
            at = _read_number(data, at)[1]
            if data[at] == 0xFF:
                kind, (length, start) = data[at + 1], _read_number(data, at + 2)
                is_usable = length >= META_LENGTHS.get(kind, math.inf)
                if kind == KEY_SIGNATURE and not (is_usable and (data[start] + 7) % 256 <= 14 and data[start + 1] <= 1):
                    losses.append("a key signature that stands for no key is left out")
                    is_usable = False
                data[at + 1], at = kind if is_usable else SEQUENCER_SPECIFIC, start + length
                continue
            if data[at] >= 0x80:
                status, at = data[at], at + 1
            at = sum(_read_number(data, at)) if status in (0xF0, 0xF7) else at + DATA_BYTES.get(status, 0)
    return bytes(data)


def _keep_standard_chunks(data: bytes, losses: list[str]) -> bytes:
    """The header and the tracks alone. The standard says to skip other chunks, and mido refuses them."""
    at = data.find(b"MThd", 0, 256)  # RIFF and MacBinary put a header of their own first.
    if at < 0:
        raise ScoreError("it is not a MIDI file")
    chunks = []
    while at + 8 <= len(data):
        end = at + 8 + int.from_bytes(data[at + 4 : at + 8])
        chunks.append(data[at:end])
        at = end
    if not chunks or len(chunks[0]) < 14:
        raise ScoreError(CUT_OFF)
    header, stated = chunks[0], int.from_bytes(chunks[0][10:12])
    tracks = [chunk for chunk in chunks if chunk.startswith(b"MTrk")][:stated]
    # Some programs count the other chunks among the tracks.
    if len(tracks) < stated and (len(chunks) <= stated or at != len(data)):
        raise ScoreError(CUT_OFF)
    mended = (_hide_odd_events(track, losses) for track in tracks)
    return b"".join([header[:10], len(tracks).to_bytes(2), header[12:], *mended])


def _parse_file(data: bytes, losses: list[str]) -> "MidiFile":
    mido, data = require("mido", "score"), _keep_standard_chunks(data, losses)
    # mido would read such a run as one number, in quadratic time.
    if re.search(rb"(?<![\x80-\xff])[\x80-\xff]{2048}", data):
        raise ScoreError("it is a damaged MIDI file: it has a number that never ends")
    try:
        file = mido.MidiFile(file=io.BytesIO(data), clip=True)
    except EOFError:
        raise ScoreError(CUT_OFF) from None
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ScoreError(f"it is a damaged MIDI file: {str(error)[:100]}") from None
    if file.ticks_per_beat <= 0:
        raise ScoreError("it is not timed in beats; export it with bars and beats instead of SMPTE time")
    if file.type == 2 and len(file.tracks) > 1:
        raise ScoreError("it holds separate sequences (MIDI type 2); export it as type 0 or 1")
    return file


def _read_meta(message: "MetaMessage", time: Fraction, imported: ImportedScore) -> None:
    if message.type == "set_tempo" and message.tempo:
        imported.tempos.append((time, Fraction(MICROSECONDS, message.tempo)))
    elif message.type == "time_signature":
        imported.meters.append((time, (message.numerator, message.denominator)))
    elif message.type == "key_signature":
        imported.keys.append((time, message.key))
    elif message.type == "marker":
        imported.markers.append((time, _decode_text(message.text)))
    elif message.type == "text":
        text = _decode_text(message.text)
        if text in UNITS:
            imported.unit = UNITS[text]
        else:
            imported.chords.append((time, text))


def _read_track(track: "MidiTrack", whole: int, imported: ImportedScore) -> Fraction:
    """Add a part for each channel of the track. Returns the time of its end."""
    tones: defaultdict[int, list[ImportedNote]] = defaultdict(list)
    held: defaultdict[tuple[int, int], deque[int]] = defaultdict(deque)
    now = 0

    def release(channel: int, pitch: int) -> None:
        if (start := held[channel, pitch].popleft()) < now:
            tones[channel].append(ImportedNote(Fraction(start, whole), Fraction(now - start, whole), pitch))

    for message in track:
        now += message.time
        check_count(now // (32 * whole), MAX_BARS, "bars")
        if message.type == "note_on" and message.velocity:
            if message.channel == DRUM_CHANNEL:
                imported.losses.append("percussion is left out")
            else:
                held[message.channel, message.note].append(now)
        elif message.type in ("note_on", "note_off") and held[message.channel, message.note]:
            release(message.channel, message.note)
        elif message.type == "pitchwheel" and message.pitch:
            imported.losses.append("pitch bends are left out")
        elif message.is_meta:
            _read_meta(message, Fraction(now, whole), imported)
    for place, starts in held.items():
        while starts:
            imported.losses.append("notes that are never released end with their track")
            release(*place)
    name = _decode_text(track.name).strip()
    for channel in sorted(tones):
        own_name = name if len(tones) == 1 else f"{name} channel {channel + 1}".strip()
        imported.parts.append(Part(own_name, tones[channel]))
    if not tones and name in VOICES:
        imported.parts.append(Part(name))
    return Fraction(now, whole)


def _normalize_other_programs(imported: ImportedScore) -> None:
    """Interpret the text events, markers and upbeat of a file that another program wrote."""

    def is_chord(text: str) -> bool:
        return reduce_chord(text.strip()) is not None

    chords = [event for event in imported.chords if is_chord(event[1])]
    # In a karaoke file the text events are syllables, and a few of them look like chords.
    imported.chords = chords if 4 * len(chords) >= len(imported.chords) else []
    marked = [event for event in imported.markers if is_chord(event[1])]
    if any(len(text.strip()) > 1 for _, text in marked):
        imported.chords += marked
        imported.markers = [event for event in imported.markers if not is_chord(event[1])]
    # Notation programs give an upbeat a meter of its own.
    meters = sorted(dict(imported.meters).items())
    if len(meters) > 1 and meters[0][0] == 0 and meters[1][0] == Fraction(*meters[0][1]) < Fraction(*meters[1][1]):
        imported.pickup, imported.meters = meters[1][0], [(Fraction(0), meters[1][1]), *meters[1:]]


def _list_texts(track: "MidiTrack", kind: str) -> list[tuple[int, str]]:
    times = accumulate(message.time for message in track)
    return [(time, message.text) for time, message in zip(times, track, strict=True) if message.type == kind]


def _add_words(file: "MidiFile", owners: Sequence[int], imported: ImportedScore) -> None:
    """Give each part the words of its own track, or else the longest. `owners` has the track of each part."""
    texts = [text for _, text in imported.chords]
    is_karaoke = (
        any(text.startswith(("@K", "@T")) for text in texts) or sum(text[:1] in ("/", "\\") for text in texts) > 3
    )
    kinds = ("text", "lyrics") if is_karaoke else ("lyrics",)
    imported.chords = [] if is_karaoke else imported.chords
    tracks: list[Words] = []
    for track in file.tracks:
        events = max((read_midi_words(_list_texts(track, kind), imported.losses) for kind in kinds), key=len)
        tracks.append([(Fraction(time, 4 * file.ticks_per_beat), text) for time, text in events])
    longest = max(tracks, key=len, default=[])
    for part, owner in zip(imported.parts, owners, strict=True) if longest else ():
        words = tracks[owner] if 2 * len(tracks[owner]) > len(longest) else longest
        # Words that were tapped in lie a little off their notes.
        starts = {round(16 * tone.start) for tone in part.tones}
        hits = sum(any(round(16 * time) + off in starts for off in (-1, 0, 1)) for time, _ in words)
        exact = len({tone.start for tone in part.tones} & {time for time, _ in words})
        size = max(len(starts), len(words))
        part.verses, part.has_words = [words], exact > 0.6 * size or hits > 0.8 * size


def read_midi(data: bytes) -> ImportedScore:
    imported, ends, owners = ImportedScore(keys_are_signatures=True), [], list[int]()
    file = _parse_file(data, imported.losses)
    for index, track in enumerate(file.tracks):
        ends.append(_read_track(track, 4 * file.ticks_per_beat, imported))
        owners += [index] * (len(imported.parts) - len(owners))
    if imported.tempos and min(time for time, _ in imported.tempos) > 0:
        imported.tempos.append((Fraction(0), Fraction(120)))  # MIDI's tempo until one is set.
    _add_words(file, owners, imported)
    if imported.unit is None:
        _normalize_other_programs(imported)
    else:
        # Our own files mean their silent bars at the end. Other programs leave a track open after its last note.
        imported.end = max(ends)
    return imported


def write_midi(music: Music, tempos: Sequence[tuple[int, int]] = ()) -> bytes:
    """`tempos` are (tick, microseconds in a quarter note), in place of the score's one tempo."""
    mido = require("mido", "score")
    meta, tempo = mido.MetaMessage, round(MICROSECONDS / music.bpm)
    if tempo > MAX_TEMPO:
        raise ScoreError(f"MIDI cannot hold a tempo below 4 bpm, and the score has {music.bpm}")
    conductor = [(0, meta("text", text=f"{UNIT_NOTE}{music.unit}"))]
    conductor += [(start, meta("set_tempo", tempo=one)) for start, one in tempos or [(0, tempo)]]
    meter, key, chord_sounds = None, None, False
    for start, bar in zip(music.bar_starts, music.bars, strict=False):
        if bar.meter != meter:
            signature = meta("time_signature", numerator=bar.meter.beats, denominator=bar.meter.denominator)
            conductor.append((start, signature))
        keys, chords = list(bar.key_changes), list(bar.chords)
        if bar.key != key:
            keys.insert(0, (0, bar.key))
        if chord_sounds and 0 not in dict(chords):
            chords.insert(0, (0, NO_CHORD))
        conductor += [(start + offset, meta("key_signature", key=one)) for offset, one in keys]
        conductor += [(start, meta("marker", text=label.encode().decode("latin-1"))) for label in bar.labels]
        conductor += [(start + offset, meta("text", text=symbol)) for offset, symbol in chords]
        meter, key, chord_sounds = bar.meter, bar.key_at(bar.meter.ticks), bool(bar.chords)
    tracks = [conductor]
    for channel, (name, notes) in enumerate(zip(VOICES, (music.vocal, music.ins), strict=True)):
        program = mido.Message("program_change", channel=channel, program=PROGRAMS[channel])
        tracks.append([(0, meta("track_name", name=name)), (0, program)])
        for start, text in music.verses[0] if music.verses and channel == 0 else ():
            text = " ".join(text.split()) + LINE_ENDS.get(ending := get_ending(text), ending)
            tracks[-1].append((start, meta("lyrics", text=text.encode().decode("latin-1"))))
        for note in notes:
            for time, kind in ((note.start, "note_on"), (note.end, "note_off")):
                tracks[-1].append((time, mido.Message(kind, channel=channel, note=note.pitch, velocity=80)))
    file = mido.MidiFile(type=1, ticks_per_beat=QUARTER * SCALE)
    for events in tracks:
        track, now = file.add_track(), 0
        for time, message in sorted([*events, (music.bar_starts[-1], meta("end_of_track"))], key=lambda one: one[0]):
            message.time, now = (time - now) * SCALE, time
            if message.time > MAX_DELTA:
                raise ScoreError("the score has a note or a silence too long for MIDI")
            track.append(message)
    buffer = io.BytesIO()
    file.save(file=buffer)
    return buffer.getvalue()
