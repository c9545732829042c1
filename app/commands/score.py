"""Check, convert, edit or summarise a score."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ...common.errors import RequestError
from ...common.files import check_file_target, read_text
from ...lyrics.tidying import tidy_lyrics
from ...score.formats.reading import is_imported, is_recording
from ...score.music import ScoreError
from ...score.score import Score
from ...song.fields import parse_bpm
from ..recording_flags import add_recording_flags, make_recording_reader
from .flag_types import make_flag_type

MAX_TIMES = 99
INPUTS = "ABC, MIDI, MusicXML, a take, or a recording of a melody or a whole mix"
OUTPUTS = "an .abc, .mid, .musicxml or .svg file, or a .wav, .flac, .mp3, .ogg or .m4a file to hear it"
SECTION = 'a label (every section that has it), a label and a count ("chorus 2"), or a number from `score show`'


def add_arguments(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

    def action(name: str, summary: str) -> ArgumentParser:
        one = actions.add_parser(name, help=summary, description=summary)
        one.add_argument("file", type=Path, help=INPUTS)
        one.add_argument("--track", help="the melody's track or part, by name or by number from 1")
        tempo = "the tempo at which a recording was performed (default: a guess)"
        tempo = f"the new tempo in quarter notes a minute; also {tempo}" if name == "edit" else tempo
        one.add_argument("--bpm", type=make_flag_type(parse_bpm), metavar="N", help=tempo)
        add_recording_flags(one, with_device=True)
        return one

    action("check", "Say whether an ABC file is in the model's dialect, or whether another file can be imported.")
    convert = action("convert", "Write a score in another format, and say what was lost.")
    convert.add_argument("target", type=Path, nargs="?", metavar="OUT", help=OUTPUTS)
    convert.add_argument("-o", "--output", type=Path, help="the same as OUT")
    edit = action("edit", "Change a score's sections, key, tempo, chords or voices.")
    edit.add_argument("-o", "--output", type=Path, help=f"{OUTPUTS} (default: ABC on standard output)")
    pitch = edit.add_mutually_exclusive_group()
    pitch.add_argument("--transpose", type=int, metavar="SEMITONES", help="move every note, chord and key")
    pitch.add_argument("--key", help="transpose to this opening key, such as Bb or F#m")
    edit.add_argument("--strip-chords", action="store_true", help="remove the chord symbols")
    edit.add_argument(
        "--chords",
        action="append",
        default=[],
        metavar="[SECTION=]CHORDS",
        help='replace the chords of a section or of the whole score, as in "chorus=C G Am F" or "C | G Am"',
    )
    edit.add_argument("--harmonize", action="store_true", help="give chords that fit the melody to bars without any")
    edit.add_argument("--instrumental", action="store_true", help="give the sung line to the instrument")
    edit.add_argument("--cut", action="append", default=[], metavar="SECTION", help=f"remove {SECTION}")
    edit.add_argument(
        "--repeat", action="append", default=[], metavar="SECTION[:TIMES]", help="play it twice, or TIMES times"
    )
    edit.add_argument("--arrange", metavar="SECTION,...", help="play these sections in this order")
    edit.add_argument("--fit", type=Path, metavar="LYRICS_FILE", help="lay the tune out for these words")
    for writer in (convert, edit):
        writer.add_argument("--lyrics-file", type=Path, metavar="FILE", help="write these words under the notes")
        writer.add_argument("--overwrite", action="store_true", help="replace the output")
    action("show", "Summarise a score by section.")


def read_take(file: Path) -> Score | None:
    """The score of a take with the words that it sang, or None for any other file."""
    # These import numpy, which ABC does not need.
    from ...song.daw import read_sung_score
    from ...song.song import Song
    from ...song.takes import is_take, read_take_score

    if not is_take(file):
        return None
    read_take_score(song := Song.load(file))  # It says why a take has no score.
    return read_sung_score(song).score


def load_score(args: Namespace, sets_tempo: bool = False) -> Score:
    file, track, bpm = args.file, args.track, args.bpm
    take = read_take(file) if is_recording(file) or file.is_dir() else None
    if take is None and is_recording(file) and is_imported(file):
        if track is not None:
            raise RequestError("--track picks a part of a score file, and a recording has only one")
        with (reader := make_recording_reader(args)).open(file) as recording:
            return reader.read(recording, bpm).score
    if take is not None:
        if track is not None or (bpm is not None and not sets_tempo):
            raise RequestError(f"{file} is a take, whose own score is used, so --track and --bpm do not apply")
        score = take
    else:
        score = Score.load(file, int(track) if track and track.isdecimal() else track)
    if bpm is not None and not sets_tempo:
        raise RequestError("here --bpm is the tempo of a recording; `yue2-hf score edit --bpm` changes that of a score")
    if args.recording_kind or args.transcriber:
        raise RequestError(f"--recording-kind and --transcriber cannot be used: {file} is no recording to transcribe")
    return score


def summarize(score: Score) -> str:
    bars, chords = score.sections[-1].bars.stop, "with chords" if score.has_chords else "no chords"
    length = "1 bar" if bars == 1 else f"{bars} bars"
    return f"{score.key}, {score.meter}, {score.bpm} bpm, {length}, {score.seconds:.1f} s, {chords}"


def check(args: Namespace) -> None:
    if args.file.suffix.lower() == ".abc" and not any((args.track, args.bpm, args.recording_kind, args.transcriber)):
        try:
            score = Score.from_abc(read_text(args.file))
        except ScoreError as error:
            raise ScoreError(f"{args.file}: {error}. `yue2-hf score convert` rewrites ordinary ABC") from None
    else:
        score = load_score(args)
    print(f"{args.file}: {summarize(score)}")


def read_lyrics(file: Path) -> str:
    return tidy_lyrics(read_text(file))


def add_words(score: Score, file: Path | None) -> Score:
    return score if file is None else score.with_lyrics(read_lyrics(file))


def convert(args: Namespace) -> None:
    if (args.target is None) == (args.output is None):
        raise RequestError("name one output, as OUT or with --output")
    check_file_target(target := args.target or args.output, args.overwrite)
    print(add_words(load_score(args), args.lyrics_file).save(target, args.overwrite))


def find_sections(score: Score, name: str) -> list[int]:
    if not name.strip().isdecimal():
        return score.find(name)
    if not 1 <= int(name) <= len(score.sections):
        raise ScoreError(f"the score's sections are numbered 1 to {len(score.sections)}, not {name.strip():.20}")
    return [int(name) - 1]


def rearrange(score: Score, repeats: list[str], cuts: list[str], arrangement: str | None) -> Score:
    """Every name and number means a section of the score as it was read, so the order of the flags plays no part."""
    times = [1] * len(score.sections)
    for value in repeats:
        name, _, count = value.rpartition(":") if ":" in value else (value, "", "2")
        if not count.strip().isdecimal() or not 1 <= int(count) <= MAX_TIMES:
            raise RequestError(f"--repeat takes SECTION or SECTION:TIMES, from 1 to {MAX_TIMES}; not {value!r:.40}")
        for index in find_sections(score, name):
            times[index] = int(count)
    for index in (index for name in cuts for index in find_sections(score, name)):
        if times[index] > 1:
            raise RequestError(f"section {index + 1} is named by both --cut and --repeat")
        times[index] = 0
    order = list(range(len(times)))
    if arrangement is not None:
        order = [index for name in arrangement.split(",") for index in find_sections(score, name)]
    if not any(times[index] for index in order):
        raise RequestError("--cut would leave no section")
    return score.arrange(index for index in order for _ in range(times[index]))


def replace_chords(score: Score, values: list[str]) -> Score:
    """Chords for the whole score go in first, so that those of a section win."""
    for value in sorted(values, key=lambda value: "=" in value):
        name, _, chords = value.rpartition("=")
        for section in find_sections(score, name) if name else [None]:
            score = score.with_chords(chords, section)
    return score


def edit(args: Namespace) -> None:
    if args.output is not None:
        check_file_target(args.output, args.overwrite)
    score = load_score(args, sets_tempo=True)
    # Typed chords are meant in the new key, and for the sections as they were read.
    score = score.transpose(args.transpose or 0) if args.key is None else score.with_key(args.key)
    score = replace_chords(score.without_chords() if args.strip_chords else score, args.chords)
    score = rearrange(score.harmonize() if args.harmonize else score, args.repeat, args.cut, args.arrange)
    score = score if args.bpm is None else score.with_tempo(args.bpm)
    score = score if args.fit is None else score.fit(read_lyrics(args.fit))
    score = add_words(score, args.lyrics_file)
    score = score.instrumental() if args.instrumental else score
    if args.output is None:
        if args.lyrics_file:
            raise RequestError("--lyrics-file needs --output with a format that holds words: MusicXML, MIDI or SVG")
        sys.stdout.write(score.to_abc())
    else:
        print(score.save(args.output, args.overwrite))


def format_clock(seconds: float) -> str:
    minutes, tenths = divmod(round(seconds * 10), 600)
    return f"{minutes}:{tenths / 10:04.1f}"


def show(args: Namespace) -> None:
    score = load_score(args)
    rows = [("#", "section", "bars", "start", "seconds", "sung notes")]
    for number, (label, bars, start, end, sung) in enumerate(score.sections, 1):
        name = label if label.isprintable() else ascii(label)
        span = f"{bars.start + 1}-{bars.stop}" if len(bars) > 1 else str(bars.stop)
        rows.append((str(number), name[:40] or "-", span, format_clock(start), f"{end - start:.1f}", str(sung)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(summarize(score))
    for row in rows:
        print("  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "><>>>>", widths, strict=True)))
    if score.lyrics:
        print(f"\n{score.lyrics}", end="")


def run(args: Namespace) -> None:
    {"check": check, "convert": convert, "edit": edit, "show": show}[args.action](args)
