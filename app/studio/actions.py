"""What the page's buttons do, without the page."""

import hashlib
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ...common.checks import check_integer, check_number
from ...common.errors import warn
from ...common.files import write_bytes
from ...loaders.sources import SYNTHETIC
from ...pipeline_yue2 import Yue2Pipeline
from ...protocol_yue2 import FRAMES_PER_SECOND
from ...score.formats.reading import read_any_abc
from ...score.music import ScoreError
from ...score.score import Score
from ...song import spans
from ...song.arguments import make_request
from ...song.request import FIELDS, NO_LYRICS, Request
from ...song.song import Song
from ...song.steering import parsed
from ...workflows.editing import Extending, Retaking
from ...workflows.recognition import Recognizer
from ...workflows.song_task import SongTask
from ...workflows.timed_lyrics import align
from ...workflows.words import lyric_lines
from .library import Library, clock
from .operation import Operation, collecting

MOST_TAKES = 4


class Form(NamedTuple):
    """The page's fields. An empty one, or 0 for a number, leaves the choice to the model or the score."""

    style: str = ""
    lyrics: str = ""
    length: float | None = None
    bpm: float | None = None
    key: str = ""
    seed: str = ""
    score: str = ""


class Take(NamedTuple):
    summary: str
    audio: Path | None
    downloads: list[Path]
    sections: list[tuple[str, int]]


def read_score(text: str) -> Score:
    """The dialect, or ordinary ABC."""
    try:
        music, clean, warnings = read_any_abc(text)
    except ScoreError as error:
        raise ScoreError(f"the score cannot be read: {error}") from None
    return Score(music, clean, tuple(warnings))._logged()


def import_score(upload: Path) -> str:
    try:
        return Score.load(upload).to_abc()
    except ValueError as error:
        raise ValueError(str(error).replace(str(upload), f"the file {upload.name}")) from None


def _check_style(form: Form) -> None:
    if not form.style.strip():
        raise ValueError("describe a style first, such as 'warm piano pop, female vocal'")


def _seed(text: str) -> int | None:
    if not re.fullmatch(r"[0-9]{0,20}", text := text.strip()):
        raise ValueError("the seed must be a whole number, or empty for a new one each time")
    return int(text) if text else None


def _readable_score(song: Song) -> Score | None:
    try:
        return None if song.abc is None else parsed(song.abc)
    except ScoreError:
        return None


class Studio:
    """`defaults` are further fields of every request, such as `num_inference_steps`."""

    def __init__(
        self, pipe: Yue2Pipeline, songs: Path, recognizer: str | None = None, offline: bool = False, **defaults: object
    ) -> None:
        self.pipe, self.library, self.defaults = pipe, Library(songs), defaults
        self.recognizer, self.offline = recognizer, offline
        # The page is served copies from here, and nothing from the songs' own folders.
        self.scratch = Path(tempfile.mkdtemp(prefix="yue2-studio-"))
        self._worker, self._lock = ThreadPoolExecutor(1), threading.Lock()
        self._latest: tuple[Operation, Future[Any]] | None = None

    @property
    def is_synthetic(self) -> bool:
        return any(str(part.config.name_or_path) == SYNTHETIC for part in (self.pipe.model, self.pipe.vae))

    def close(self) -> None:
        self.stop()
        self._worker.shutdown()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def start(self, action: Callable[..., Any], *arguments: object) -> tuple[Operation, Future[Any]]:
        """Run `action(operation, *arguments)` in the background, where it goes on if the page is closed."""

        def work() -> Any:
            with collecting(operation.notes):
                return action(operation, *arguments)

        with self._lock:
            if self.running():
                raise ValueError("the studio is still working: wait for it, or press Stop")
            operation = Operation()
            self._latest = operation, self._worker.submit(work)
            return self._latest

    def running(self) -> tuple[Operation, Future[Any]] | None:
        latest = self._latest
        return None if latest is None or latest[1].done() else latest

    def stop(self) -> None:
        if running := self.running():
            running[0].stop()

    def _request(self, form: Form) -> Request:
        score = read_score(form.score) if form.score.strip() else None
        length = FIELDS["audio_duration"].check("the length in seconds", form.length) if form.length else None
        fields = {
            "style": form.style,
            "lyrics": form.lyrics if form.lyrics.strip() else None,
            "audio_duration": length,
            "bpm": FIELDS["bpm"].check("the tempo", round(form.bpm)) if form.bpm else None,
            "key": form.key or None,
            "seed": _seed(form.seed),
            "abc": score,
        }
        request = make_request(self.defaults | fields)
        if score is not None and request.abc is not None:
            written, sung = score, parsed(request.abc)
            if (written.key, written.bpm, written.seconds) != (sung.key, sung.bpm, sung.seconds):
                warn(
                    f"The score's text is in {written.key} at {written.bpm} bpm and lasts {clock(written.seconds)}. "
                    "It is fitted to the length, tempo and key that you set; clear those to keep it as written."
                )
        return request

    def sheet(self, form: Form) -> tuple[Score, bytes]:
        """The score as it would be sung, and its SVG."""
        if not form.score.strip():
            raise ValueError("there is no score yet: plan one, or drop in a file")
        score = parsed(self._request(form).abc or "")
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            return score, score.save(Path(folder, "score.svg")).read_bytes()

    def plan(self, operation: Operation, form: Form) -> Song:
        _check_style(form)
        request = self._request(form._replace(score=""))
        if self.is_synthetic and not request.is_steered:
            raise ValueError("synthetic weights can write a score only if you set a length, a tempo or a key")
        (song,) = operation.songs(self.pipe, [SongTask(Song(request), last="abc")])
        operation.score = song.abc
        return song

    def render(self, operation: Operation, form: Form, takes: int = 1) -> None:
        """Takes of one score, which is planned first if the form has none."""
        takes = check_integer("the number of takes", takes, 1, MOST_TAKES)
        _check_style(form)
        first = Song(self._request(form)) if form.score.strip() else self.plan(operation, form)
        self._make(operation, [SongTask(replace(first, request=take)) for take in first.request.takes(takes)])

    def retake(
        self, operation: Operation, name: str, section: int | None, start: float | None, end: float | None
    ) -> None:
        song = self.library.open(name)
        times = (start, end or None) if section is None else (None, None)
        asked = spans.retake(song, *times, section, None, None)
        self._make(operation, [Retaking(self.pipe, song, asked).task()])

    def extend(
        self, operation: Operation, name: str, seconds: float | None, lyrics: str = "", keep: float | None = None
    ) -> None:
        song = self.library.open(name)
        if keep and song.codes is not None:
            check_number("the time to go on from", keep, 0, len(song.codes) / FRAMES_PER_SECOND, above=True)
        asked = spans.extension(song, seconds or 0, lyrics if lyrics.strip() else None, keep or None, None, None)
        self._make(operation, [Extending(self.pipe, song, asked).task()])

    def _make(self, operation: Operation, tasks: list[SongTask]) -> None:
        for song in operation.songs(self.pipe, tasks):
            operation.saved.append(self.library.add(song))

    def time_lyrics(self, operation: Operation, name: str) -> list[Path]:
        song = self.library.open(name)
        if song.audio is None or song.request.instrumental or not lyric_lines(song.request.lyrics):
            raise ValueError("this take has no sung words to time")
        operation.doing = "Loading the speech recognizer, which is downloaded the first time"
        whisper = Recognizer(self.recognizer, None, self.pipe._recognizer_device, self.offline)
        operation.doing = "Listening for the words"
        # The recognizer has no way to be stopped but from inside its own steps.
        with whisper.model.register_forward_pre_hook(lambda *_: operation.check()):
            timed = align(song, recognizer=whisper)
        if not timed.lines:
            raise ValueError("no line of the lyrics was heard in this take")
        for line in timed.unsung:
            warn(f"Not heard: {line}")
        return [timed.save(self._export(name, suffix), overwrite=True) for suffix in (".lrc", ".srt")]

    def _export(self, name: str, suffix: str) -> Path:
        """The same path each time, so that opening a take again takes no more space."""
        stem = re.sub(r"[^\w-]+", "_", name)[:60]
        return self.scratch / hashlib.sha256(os.fsencode(name)).hexdigest() / (stem + suffix)

    def take(self, name: str) -> Take:
        song = self.library.open(name)
        score, audio, downloads, sections = _readable_score(song), None, [], []
        facts = [f"seed {song.request.seed}"]
        if song.audio is None:
            facts.append("no audio yet: open it in the editor and render it")
        else:
            downloads.append(audio := self._export(name, ".flac"))
            write_bytes(audio, (self.library.path(name) / "audio.flac").read_bytes(), overwrite=True)
        if score is not None:
            facts.insert(0, f"{score.key}, {score.meter}, {score.bpm} bpm")
            downloads += [score.save(self._export(name, suffix), overwrite=True) for suffix in (".mid", ".musicxml")]
            for index, one in enumerate(score.sections):
                sections.append((f"{one.label or 'opening'} ({clock(one.start)} to {clock(one.end)})", index))
        if "semantic" in song.truncated:
            facts.append("cut off at the length limit")
        return Take(" · ".join(facts), audio, downloads, sections)

    def reopen(self, name: str) -> Form:
        """The fields that would make another take of it. The score has its tempo and key, and the seed is new."""
        song = self.library.open(name)
        request = song.request
        lyrics = "" if request.instrumental or request.lyrics == NO_LYRICS else request.lyrics
        return Form(request.style, lyrics, request.audio_duration, score=song.abc or request.abc or "")
