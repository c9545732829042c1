"""The user's own lines, timed by aligning them to what is recognized."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from ..common.audio_input import AudioSource, read_audio
from ..common.checks import check_path
from ..common.errors import RequestError
from ..common.files import check_file_target, write_bytes
from ..lyrics.words import lyric_lines, split_units
from ..song.arguments import lyrics_text
from ..song.song import Song
from .line_matching import match_lines
from .missed_lines import SHORTEST_LINE_SECONDS, Forcer, NumberedLine, find_missed_lines
from .recognition import RATE, Recognizer, RecognizerSource, TimedText

MAX_CHARACTERS = 50_000
# An .lrc line stays up until the next one, so a longer pause gets an empty line.
PAUSE_SECONDS = 3.0


def check_lyrics_target(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() not in (".lrc", ".srt"):
        raise RequestError(f"timed lyrics are written as .lrc or .srt, not as {path.name!r}")
    check_file_target(path, overwrite)


def _format_lrc(seconds: float) -> str:
    minutes, rest = divmod(round(seconds * 100), 6000)
    return f"[{minutes:02}:{rest // 100:02}.{rest % 100:02}]"


def _format_srt(seconds: float) -> str:
    minutes, rest = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{rest // 1000:02},{rest % 1000:03}"


@dataclass(frozen=True)
class TimedLyrics:
    lines: list[TimedText]  # In the order in which they were sung.
    unsung: list[str]
    language: str

    def _lrc(self) -> str:
        rows = []
        for line, following in zip(self.lines, [*self.lines[1:], None], strict=False):
            rows.append(f"{_format_lrc(line.start)}{line.text}\n")
            if following is None or following.start - line.end > PAUSE_SECONDS:
                rows.append(f"{_format_lrc(line.end)}\n")
        return "".join(rows)

    def _srt(self) -> str:
        rows = []
        for number, (text, start, end) in enumerate(self.lines, 1):
            # Players read "<" as the start of markup, and "-->" as a time line.
            text = text.replace("-->", "→").replace("<", "‹")
            rows.append(f"{number}\n{_format_srt(start)} --> {_format_srt(end)}\n{text}\n\n")
        return "".join(rows)

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> Path:
        """Write an .lrc or .srt file, in UTF-8, and return its path. `overwrite` replaces a file that exists."""
        path = check_path(path).expanduser()
        check_lyrics_target(path, overwrite)
        write_bytes(path, (self._lrc() if path.suffix.lower() == ".lrc" else self._srt()).encode(), overwrite)
        return path


def _drop_strays(heard: list[TimedText], first: int, last: int, line: list[str]) -> tuple[int, int]:
    """A wrong word at a line's edge is the line's own, misheard, unless a pause sets it apart.

    A longer pause sets a right word apart too: a short one may well be heard by chance.
    """
    if last - first > 1:
        first += heard[first + 1].start - heard[first].start > 2 * PAUSE_SECONDS
        last -= heard[last].start - heard[last - 1].start > 2 * PAUSE_SECONDS
    own = [at for at in range(first, last + 1) if heard[at].text in line] or [first, last]
    pauses = [at for at in range(first, last) if heard[at + 1].start - heard[at].start > PAUSE_SECONDS]
    return (
        max([first, *(at + 1 for at in pauses if at < own[0])]),
        min([last, *(at for at in pauses if at >= own[-1])]),
    )


def _covers(line: TimedText, other: TimedText) -> bool:
    return line.start <= (other.start + other.end) / 2 <= line.end


def time_lines(
    texts: list[str], words: list[TimedText], language: str, seconds: float, force: Forcer | None = None
) -> TimedLyrics:
    """The lines' times from the words that were heard. With `force`, the lines that they miss are searched for."""
    heard = [TimedText(unit, word.start, word.end) for word in words for unit in split_units(word.text)]
    units = [split_units(text) for text in texts]
    found: list[NumberedLine] = []
    moved: list[NumberedLine] = []
    for number, first, last, is_in_place in match_lines(units, [word.text for word in heard]):
        first, last = _drop_strays(heard, first, last, units[number])
        timed = TimedText(texts[number], heard[first].start, heard[last].end)
        (found if is_in_place else moved).append(NumberedLine(number, timed))
    placed = find_missed_lines(texts, found, seconds, force) if force and found else []
    # Where a line was misheard as another, the one that belongs there wins.
    moved = [one for one in moved if not any(_covers(other.timed, one.timed) for other in placed)]
    found = sorted(found + placed + moved, key=lambda line: line.timed.start)
    lines: list[TimedText] = []
    limit = seconds
    for _, (text, start, end) in reversed(found):
        start = max(0.0, min(start, limit - 0.01))
        end = min(max(end, start + SHORTEST_LINE_SECONDS), limit)
        lines.append(TimedText(text, round(start, 2), round(end, 2)))
        limit = start
    sung = {line.number for line in found}
    return TimedLyrics(lines[::-1], [text for number, text in enumerate(texts) if number not in sung], language)


def align(
    audio: AudioSource | Song,
    lyrics: str | os.PathLike[str] | None = None,
    recognizer: "RecognizerSource | Recognizer" = None,
    language: str | None = None,
    device: torch.device | str | None = None,
    local_files_only: bool = False,
) -> TimedLyrics:
    """Time the lines of the lyrics in a recording.

    Args:
        audio: A `Song`, a file, its bytes, or an `(array, rate)`.
        lyrics: The text, or a `Path` to it. A `Song` brings its own.
        recognizer: A Whisper model's Hub id or folder, or a transformers pipeline of one.
        language: A code or a name, such as "zh" or "Spanish". By default it is detected.
        device: Where a recognizer that has to be loaded runs. The default is a GPU if there is one.
        local_files_only: Load the recognizer without asking the Hub.

    Example:
        >>> align("song.mp3", Path("words.txt")).save("song.lrc")
    """
    if isinstance(audio, Song):
        if audio.audio is None:
            raise RequestError("this song has no audio yet: finish or decode it first")
        if lyrics is None:
            lyrics = "" if audio.sung_request.instrumental else audio.sung_request.lyrics
        audio = (audio.audio, audio.sampling_rate)
    lyrics = None if lyrics is None else lyrics_text(lyrics)
    if not isinstance(lyrics, str):
        raise RequestError(f"lyrics must be the text or a Path to it, not {type(lyrics).__name__}")
    if len(lyrics) > MAX_CHARACTERS:
        raise RequestError(f"the lyrics are longer than the limit of {MAX_CHARACTERS} characters")
    if not (texts := lyric_lines(lyrics)):
        raise RequestError("the lyrics have no words to time")
    samples = read_audio(audio, RATE, 1)[0]
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    listener = (
        recognizer if isinstance(recognizer, Recognizer) else Recognizer(recognizer, language, device, local_files_only)
    )
    language = listener.detect_language([samples], lyrics)
    force = partial(listener.force_lines, samples, language)
    return time_lines(texts, listener.words(samples, language), language, len(samples) / RATE, force)
