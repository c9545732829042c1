"""Reads and writes score files, choosing the format by suffix."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ...common import files
from ...common.checks import check_integer
from ...common.errors import RequestError, warn
from ..music import MAX_BPM, VOICES, LineError, MixError, Music, ScoreError
from ..reader import Reading, VoicesDifferError, check_text, normalize_line_ends, read_abc
from . import midi
from .abc_parser import read_tune
from .musicxml import read_musicxml
from .musicxml_file import MAX_XML_BYTES, compress
from .musicxml_writer import write_musicxml
from .reduction import Part, find_track, reduce
from .svg import engrave

ABC_SUFFIXES = (".abc", ".txt")
MIDI_SUFFIXES = (".mid", ".midi")
KARAOKE_SUFFIXES = (".kar", ".rmi")  # MIDI that is read but not written.
MUSICXML_SUFFIXES = (".musicxml", ".xml", ".mxl")
SCORE_SUFFIXES = (*ABC_SUFFIXES, *MIDI_SUFFIXES, *KARAOKE_SUFFIXES, *MUSICXML_SUFFIXES)
PREVIEW_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".m4a")
WRITABLE = (*ABC_SUFFIXES, *MIDI_SUFFIXES, *MUSICXML_SUFFIXES, ".svg", *PREVIEW_SUFFIXES)
Lines = list[tuple[int, str]]  # With their numbers in the file.


def is_recording(path: Path) -> bool:
    """Every file that is not named as a score goes to the decoder, which knows its formats by their contents."""
    return path.suffix.lower() not in SCORE_SUFFIXES


def is_imported(path: Path) -> bool:
    """Whether a file is MIDI, MusicXML or sound, as against a score's text under any name."""
    from ...common.audio_input import has_sound_track

    return has_sound_track(path) if is_recording(path) else path.suffix.lower() not in ABC_SUFFIXES


def _strip_fences(lines: Lines) -> Lines:
    """The lines of the first Markdown code block that holds a tune, or all lines if there is none."""
    fences = [index for index, (_, line) in enumerate(lines) if line.startswith(("```", "~~~"))]
    blocks = [lines[start + 1 : stop] for start, stop in zip(fences[::2], [*fences[1::2], len(lines)], strict=False)]
    tunes = [block for block in blocks if any(line.startswith("K:") for _, line in block)]
    if not tunes:
        return [(number, line) for number, line in lines if not line.startswith(("```", "~~~"))]
    # Later tunes stay, so that the report can count them.
    return tunes[0] + [line for block in tunes[1:] if any(one.startswith("X:") for _, one in block) for line in block]


def _read_dialect(lines: Lines, terminated: bool) -> Reading:
    """Read the model's dialect, forgiving blank lines and stray spaces. Errors keep the file's line numbers."""

    def tidy(line: str) -> str:
        if line.startswith("%"):
            return f"% {line[1:].strip()}"
        if line.startswith("V:"):
            return " ".join(["V:", *line[2:].split()])
        return "".join(line.split())

    text = "\n".join(tidy(line) for _, line in lines if line)
    numbers = [number for number, line in lines if line]
    reading = read_abc(text + "\n" if terminated else text, numbers)
    return reading._replace(text=reading.text and text + "\n")


def _read_ordinary(lines: Lines, track: int | str | None, strict_error: ScoreError | None = None) -> Reading:
    """Read ordinary ABC.

    `strict_error` is given for text that has the dialect's voices but is not valid in it. Wrong bar lengths and ties
    are then errors too.
    """
    try:
        imported = read_tune(lines, strict=strict_error is not None)
    except ScoreError as fault:
        # The strict reader's message is the more exact, unless it only met an ordinary feature on another line.
        elsewhere = isinstance(fault, LineError) and fault.line != getattr(strict_error, "line", None)
        raise (fault if strict_error is None or elsewhere else strict_error) from None
    if strict_error:
        imported.losses.insert(0, f"read as ordinary ABC, since it is outside the model's dialect ({strict_error})")
    return reduce(imported, track)


def read_any_abc(text: str, track: int | str | None = None) -> Reading:
    """Read the model's dialect or ordinary ABC, which may be inside a Markdown code block."""
    check_text(text)
    every = [(number, line.strip()) for number, line in enumerate(normalize_line_ends(text).split("\n"), 1)]
    lines = _strip_fences(every)
    if not all(any(re.match(rf"V:\s*{name}\s+clef=", line) for _, line in lines) for name in VOICES):
        return _read_ordinary(lines, track)
    try:
        music, _, warnings = reading = _read_dialect(lines, terminated=not lines[-1][1] or lines[-1] != every[-1])
    except VoicesDifferError:
        raise  # Ordinary ABC lets voices differ, but here that would put the two out of step.
    except ScoreError as error:
        return _read_ordinary(lines, track, error)
    if track is None or find_track([Part(name) for name in VOICES], track) == 0:
        return reading
    if not music.ins:
        raise ScoreError("track 2 'Ins' has no notes")
    left_out = ("tracks left out: 1 'Vocal'",) if music.vocal else ()
    return Reading(replace(music, vocal=music.ins, ins=()), None, warnings + left_out)


def read_recording(path: Path, bpm: int | None = None, track: int | str | None = None, as_hum: bool = False) -> Reading:
    from ...common.audio_input import read_audio
    from .hum import read_hum
    from .hum_pitch import RATE

    bpm = None if bpm is None else check_integer("bpm", bpm, 1, MAX_BPM)
    try:
        samples = read_audio(path, RATE, 1)[0]
    except RequestError as error:
        raise ScoreError(f"{error}. A score file is read by its suffix: {', '.join(SCORE_SUFFIXES)}") from None
    with _name_errors(path):
        return reduce(read_hum(samples, bpm, as_hum), track)


@contextmanager
def _name_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except ScoreError as error:
        raise (MixError if isinstance(error, MixError) else ScoreError)(f"{path}: {error}") from None


def read_score(path: Path, track: int | str | None = None) -> Reading:
    if is_recording(path):
        return read_recording(path, track=track)
    suffix = path.suffix.lower()
    with _name_errors(path):
        if suffix in ABC_SUFFIXES:
            return read_any_abc(files.read_text(path), track)
        if suffix in (*MIDI_SUFFIXES, *KARAOKE_SUFFIXES):
            return reduce(midi.read_midi(files.read_bytes(path, midi.MAX_BYTES)), track)
        return reduce(read_musicxml(files.read_bytes(path, MAX_XML_BYTES)), track)


def write_score(music: Music, abc_text: str, path: Path, overwrite: bool) -> None:
    if (suffix := path.suffix.lower()) not in WRITABLE:
        raise ScoreError(f"cannot write {path} as a score: its suffix must be one of {', '.join(WRITABLE)}")
    files.check_file_target(path, overwrite)
    if suffix in ABC_SUFFIXES:
        data = abc_text.encode()
    elif suffix in MIDI_SUFFIXES:
        data = midi.write_midi(music)
    elif suffix in MUSICXML_SUFFIXES:
        data = compress(write_musicxml(music)) if suffix == ".mxl" else write_musicxml(music)
    elif suffix in PREVIEW_SUFFIXES:
        from ...common.audio import encode_audio
        from .preview import RATE, synthesize

        data = encode_audio(synthesize(music)[None], suffix[1:], rate=RATE)
    else:
        data = engrave(music)
    files.write_bytes(path, data, overwrite)
    if suffix in ABC_SUFFIXES and (any(music.verses) or music.loose_lyrics):
        warn("Score: the model's dialect of ABC holds no words. MusicXML keeps them, and `score show` prints them.")
    elif suffix in MIDI_SUFFIXES and len(music.verses) > 1:
        warn("Score: MIDI holds only the first verse. MusicXML keeps them all.")
