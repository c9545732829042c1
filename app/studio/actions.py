"""The studio's slow work, without the page: planning, rendering, editing a take, and timing its lyrics."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from ...common.checks import check_integer
from ...common.errors import RequestError, warn
from ...loaders.synthetic.models import is_synthetic
from ...lyrics.words import lyric_lines
from ...pipeline_yue2 import EventCallback, Yue2Pipeline
from ...song.request import Request
from ...song.song import Song
from ...song.spans import Extension, Retake
from ...workflows.call import Callbacks
from ...workflows.editing import ExtendTask, RetakeTask
from ...workflows.recognition import Recognizer
from ...workflows.timed_lyrics import align
from ..model_defaults import request_defaults
from .downloads import Downloads
from .edits import audio_seconds
from .form import Form, clock
from .library import Library
from .operation import Action, Operation

MOST_TAKES = 4


class Studio:
    """`defaults` are further fields of every request, such as `num_inference_steps`. They override the model's."""

    def __init__(
        self, pipe: Yue2Pipeline, songs: Path, recognizer: str | None = None, offline: bool = False, **defaults: object
    ) -> None:
        self.defaults = request_defaults(pipe.model.generation_config) | defaults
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
            if self.running():
                raise RequestError("the studio is still working: wait for it, or press Stop")
            self._latest = operation = Operation()
            self._worker.submit(operation.run, action)
            return operation

    def running(self) -> Operation | None:
        latest = self._latest
        return None if latest is None or latest.finished.is_set() else latest

    def stop(self) -> None:
        if running := self.running():
            running.stop()

    def _request(self, form: Form) -> Request:
        if not form.style.strip():
            raise RequestError("describe a style first, such as 'warm piano pop, female vocal'")
        return form.request(self.defaults)

    def _planned(self, operation: Operation, form: Form) -> Song:
        request = self._request(form._replace(score=""))
        if self.is_synthetic and not request.is_steered:
            raise RequestError("synthetic weights can write a score only if you set a length, a tempo or a key")
        plans: dict[int, Song] = {}
        with operation.following(self.pipe, [Song(request)], plans.__setitem__) as on_event:
            self.pipe(Song(request), stop_after="abc", callback_on_event=on_event)
        song = plans[0]
        operation.replaced_score, operation.score = form.score, song.abc
        return song

    def plan(self, operation: Operation, form: Form) -> None:
        self._planned(operation, form)
        operation.summary = "The score is ready. Hear it or edit it if you like, then press Render."

    def render(self, operation: Operation, form: Form, takes: int = 1) -> None:
        """Takes of one score, which is planned first if the form has none."""
        takes = check_integer("the number of takes", takes, 1, MOST_TAKES)
        first = Song(self._request(form)) if form.score.strip() else self._planned(operation, form)
        songs = [replace(first, request=take) for take in first.request.takes(takes)]
        self._make(operation, songs, lambda on_event: self.pipe(songs, callback_on_event=on_event))

    def edit(self, operation: Operation, name: str, ask: Callable[[Song], Retake | Extension]) -> None:
        """Make a new take out of the take `name`. `ask` is one of the functions in `edits`."""
        song = self.library.open(name)
        asked, operation.original = ask(song), name
        task = (
            ExtendTask(self.pipe, song, asked) if isinstance(asked, Extension) else RetakeTask(self.pipe, song, asked)
        )
        self._make(operation, [task.song], lambda on_event: self.pipe._run([task], Callbacks(on_event=on_event)))
        if isinstance(asked, Retake) and asked.changed:
            operation.summary += f" Sung again: {', '.join(asked.changed)}."

    def _make(self, operation: Operation, songs: list[Song], run: Callable[[EventCallback], object]) -> None:
        """Save each song as soon as `run` has finished it."""
        lengths: dict[str, str] = {}

        def save(index: int, song: Song) -> None:
            if operation.original is not None:
                song = replace(
                    song, origin=song.origin | {"from": song.origin["from"] | {"folder": operation.original}}
                )
            lengths[song.save(folders[index]).name] = clock(audio_seconds(song))
            operation.saved = [folder.name for folder in folders if folder.name in lengths]

        with self.library.new_folders(len(songs)) as folders, operation.following(self.pipe, songs, save) as on_event:
            run(on_event)
        operation.summary = f"Saved {', '.join(f'{name} ({lengths[name]})' for name in operation.saved)}."

    def time_lyrics(self, operation: Operation, name: str) -> None:
        song = self.library.open(name)
        if song.audio is None or song.request.instrumental or not lyric_lines(song.request.lyrics):
            raise RequestError("this take has no sung words to time")
        operation.doing = "Loading the speech recognizer, which is downloaded the first time"
        whisper = Recognizer(self.recognizer, None, self.pipe._recognizer_device, self.offline)
        operation.doing = "Listening for the words"
        # The recognizer has no way to be stopped but from inside its own steps.
        with whisper.model.register_forward_pre_hook(lambda *_: operation.check()):
            timed = align(song, recognizer=whisper)
        if not timed.lines:
            raise RequestError("no line of the lyrics was heard in this take")
        for line in timed.unsung:
            warn(f"Not heard: {line}")
        paths = [self.downloads.path(name, song, suffix) for suffix in (".lrc", ".srt")]
        operation.files = [timed.save(path, overwrite=True) for path in paths]
        operation.summary = f"The timed lyrics of {name} are under Download."
