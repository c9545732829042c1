"""The studio's slow work, without the page: planning, rendering, editing a take, and timing its lyrics."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from ...common.checks import check_integer
from ...common.errors import RequestError, warn
from ...loaders.synthetic.models import is_synthetic
from ...lyrics.words import lyric_lines
from ...pipeline_yue2 import Yue2Pipeline
from ...song.request import Request
from ...song.song import Song
from ...workflows.recognition import Recognizer
from ...workflows.timed_lyrics import align
from ..model_defaults import read_model_defaults
from .downloads import Downloads
from .edits import Edit, audio_seconds
from .form import Form, format_clock
from .library import Library
from .operation import Action, Operation

MOST_TAKES = 4


class Studio:
    """`defaults` are further fields of every request, such as `num_inference_steps`. They override the model's."""

    def __init__(
        self, pipe: Yue2Pipeline, songs: Path, recognizer: str | None = None, offline: bool = False, **defaults: object
    ) -> None:
        self.defaults = read_model_defaults(pipe.model) | defaults
        self.pipe, self.library, self.downloads = pipe, Library(songs), Downloads()
        self.recognizer, self.offline = recognizer, offline
        self.is_synthetic = is_synthetic(pipe.model) or is_synthetic(pipe.vae)
        self._worker, self._lock = ThreadPoolExecutor(1), threading.Lock()
        self._latest: Operation | None = None

    def close(self) -> None:
        self.stop()
        self._worker.shutdown()
        self.downloads.close()

    def start(self, action: Action) -> Operation:
        """Run `action` in the background, where it goes on if the page is closed."""
        with self._lock:
            if self.current:
                raise RequestError("the studio is still working: wait for it, or press Stop")
            self._latest = operation = Operation()
            self._worker.submit(operation.run, action)
            return operation

    @property
    def current(self) -> Operation | None:
        latest = self._latest
        return None if latest is None or latest.finished.is_set() else latest

    def stop(self) -> None:
        if operation := self.current:
            operation.stopped = True

    def _make_request(self, form: Form) -> Request:
        if not form.style.strip():
            raise RequestError("describe a style first, such as 'warm piano pop, female vocal'")
        return form.to_request(self.defaults)

    def plan(self, operation: Operation, form: Form) -> Song:
        song = Song(self._make_request(form._replace(score="")))
        output = self.pipe(song, stop_after="abc", callback_on_event=operation.follow([song]))
        operation.check()
        assert not isinstance(output, tuple)
        operation.replaced_score, operation.score = form.score, output.songs[0].abc
        operation.summary = "The score is ready. Hear it or edit it if you like, then press Render."
        if song.request.cot == "off":
            operation.summary = "The LoRA in use sings without a score, so there is none to plan. Press Render."
        return output.songs[0]

    def render(self, operation: Operation, form: Form, takes: int = 1) -> None:
        """Takes of one score, which is planned first if the form has none."""
        takes = check_integer("the number of takes", takes, 1, MOST_TAKES)
        first = Song(self._make_request(form)) if form.score.strip() else self.plan(operation, form)
        songs = [replace(first, request=take) for take in first.request.takes(takes)]
        self._make_takes(operation, songs, partial(self.pipe, songs))

    def edit(self, operation: Operation, name: str, prepare: Callable[..., Edit], *fields: object) -> None:
        """Make a new take out of the take `name`. `prepare` is a function of `edits`, and `fields` are for it."""
        song, operation.original = self.library.open(name), name
        self._make_takes(operation, [song], prepare(self.pipe, song, *fields))

    def _make_takes(self, operation: Operation, songs: list[Song], call: Callable[..., object]) -> None:
        """Save each song as soon as `call`, a call of the pipeline, has finished it."""
        lengths: dict[str, str] = {}

        def save(index: int, song: Song) -> None:
            if operation.original is not None:
                song.origin["from"]["folder"] = operation.original
            lengths[song.save(folders[index]).name] = format_clock(audio_seconds(song))
            operation.takes = [folder.name for folder in folders if folder.name in lengths]
            operation.summary = f"Saved {', '.join(f'{name} ({lengths[name]})' for name in operation.takes)}."
            if sections := song.origin.get("changed"):
                operation.summary += f" Sung again: {', '.join(sections)}."

        with self.library.reserve_folders(len(songs)) as folders:
            call(callback_on_event=operation.follow(songs, save))
        operation.check()

    def time_lyrics(self, operation: Operation, name: str) -> None:
        song = self.library.open(name)
        if song.audio is None or song.request.instrumental or not lyric_lines(song.request.lyrics):
            raise RequestError("this take has no sung words to time")
        operation.progress = "Loading the speech recognizer, which is downloaded the first time", None
        whisper = Recognizer(self.recognizer, None, self.pipe._recognizer_device, self.offline)
        operation.progress = "Listening for the words", None
        # The recognizer has no way to be stopped but from inside its own steps.
        with whisper.model.register_forward_pre_hook(lambda *_: operation.check()):
            lyrics = align(song, recognizer=whisper)
        if not lyrics.lines:
            raise RequestError("no line of the lyrics was heard in this take")
        for line in lyrics.unsung:
            warn(f"Not heard: {line}")
        paths = [self.downloads.make_path(name, song, suffix) for suffix in (".lrc", ".srt")]
        operation.files = [lyrics.save(path, overwrite=True) for path in paths]
        operation.summary = f"The timed lyrics of {name} are under Download."
