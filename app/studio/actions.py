"""The studio's slow work, without the page: planning, rendering, hearing a recording, and work on a take."""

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
from ...song.request import FIELDS, Request
from ...song.song import Song
from ...workflows.recognition import Recognizer
from ...workflows.recordings import TranscriberSource
from ...workflows.timed_lyrics import align
from ..model_defaults import read_model_defaults
from . import edits, imports
from .downloads import Downloads
from .edits import Edit, audio_seconds
from .form import NO_STYLE, Form, format_clock
from .library import Library
from .operation import Action, Operation

MOST_TAKES = 4
MIX_WITH_CHORDS = "mix with chords"


class Studio:
    """`defaults` are further fields of every request, such as `num_inference_steps`. They override the model's."""

    def __init__(
        self,
        pipe: Yue2Pipeline,
        songs: Path,
        recognizer: str | None = None,
        offline: bool = False,
        transcriber: TranscriberSource = None,
        **defaults: object,
    ) -> None:
        self.defaults = read_model_defaults(pipe.model) | defaults
        self.pipe, self.library, self.downloads = pipe, Library(songs), Downloads()
        self.recognizer, self.offline, self.transcriber = recognizer, offline, transcriber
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
            raise RequestError(NO_STYLE)
        return form.to_request(self.defaults)

    def plan(self, operation: Operation, form: Form) -> Song:
        song = Song(self._make_request(form._replace(score="")))
        output = self.pipe(song, stop_after="abc", callback_on_event=operation.follow([song]))
        operation.check()
        assert not isinstance(output, tuple)
        operation.offer(form, form._replace(score=output.songs[0].abc or form.score, score_origin=""))
        operation.summary = "The score is ready. Hear it or edit it if you like, then press Render."
        if song.request.cot == "off":
            operation.summary = "The LoRA in use sings without a score, so there is none to plan. Press Render."
        return output.songs[0]

    def render(self, operation: Operation, form: Form, takes: int = 1) -> None:
        """Takes of one score, which is planned first if the form has none, or only the plan of another song."""
        takes = check_integer("the number of takes", takes, 1, MOST_TAKES)
        if form.needs_plan:
            first = self.plan(operation, form)
            operation.offer(form, form.with_plan(first.abc or ""))
        else:
            first = Song(self._make_request(form))
        songs = [replace(first, request=take) for take in first.request.takes(takes)]
        self._make_takes(operation, songs, partial(self.pipe, songs))

    def edit(self, operation: Operation, name: str, prepare: Callable[..., Edit], *fields: object) -> None:
        """Make a new take out of the take `name`. `prepare` is a function of `edits`, and `fields` are for it."""
        song, operation.original = self.library.open(name), name
        self._make_takes(operation, [song], prepare(self.pipe, song, *fields))

    def change(self, operation: Operation, form: Form) -> None:
        """Sing the editor's changes to the take that was opened in it. The next changes are then to the new take."""
        self.edit(operation, form.original, edits.change, form)
        (name,) = operation.takes
        operation.offer(form, form._replace(original=name, length=Form.from_song(self.library.open(name)).length))

    def import_recording(self, operation: Operation, form: Form, upload: Path, kind: str = "", bpm: str = "") -> None:
        """`kind` is "hum", "mix" or MIX_WITH_CHORDS. If it is empty, the sound decides."""
        tempo = FIELDS["bpm"].check("the recording's tempo", bpm) if bpm.strip() else None
        keeps_chords = kind == MIX_WITH_CHORDS
        transcriber = None if kind == "hum" else self.transcriber
        reader = replace(
            self.pipe._make_reader("mix" if keeps_chords else kind or None, transcriber), offline=self.offline
        )
        imports.import_recording(operation, form, upload, reader, self.recognizer, tempo, keeps_chords)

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
        self.downloads.add_files(name, [lyrics.save(path, overwrite=True) for path in paths])
        operation.summary = f"The timed lyrics of {name} are ready, under its Download tab."
