"""The page's fields, and which action each button calls."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import gradio as gr

from ...score.theory import MAJOR_KEYS, MINOR_KEYS
from . import markup
from .actions import MOST_TAKES, Form, Studio, import_score
from .operation import Operation, StoppedError, collecting, explain

Updates = dict[Any, Any]

POLL_SECONDS = 0.3
SYNTHETIC_LENGTH = 15
KEYS = [
    ("Any", ""),
    *((f"{key} major", key) for key in MAJOR_KEYS),
    *((f"{key[:-1]} minor", key) for key in MINOR_KEYS),
]
BY_TIME = ("The times below", -1)
LYRICS_HINT = "[Verse]\nThe harbour folds its chairs away\n\n[Chorus]\nHold the last ferry"


class Player:
    def __init__(self, letter: str, info: str) -> None:
        self.name = gr.Dropdown([], label=f"Take {letter}", info=info, interactive=True, elem_id=f"take-{letter}")
        self.audio = gr.Audio(show_label=False, interactive=False, buttons=[], elem_id=f"audio-{letter}")
        self.summary = gr.HTML()


class Page:
    def __init__(self, studio: Studio) -> None:
        self.studio = studio
        with gr.Blocks(title="YuE2 Studio", analytics_enabled=False) as self.blocks:
            gr.HTML("<h1>YuE2 Studio</h1>" + (markup.BANNER if studio.is_synthetic else ""))
            with gr.Row():
                with gr.Column(scale=2):
                    self._song_fields()
                with gr.Column(scale=3):
                    self._score_fields()
            gr.HTML("<h2>3. Listen and compare</h2>")
            self.no_takes = gr.HTML("Your takes appear here once you press Render.")
            with gr.Column(visible=False) as self.with_takes:
                self._take_fields()
            with gr.Row(elem_id="bar"):
                self.status = gr.HTML(markup.status("Describe a song, then plan its score."), elem_id="status")
                self.stop = gr.Button("Stop", variant="stop", scale=0, interactive=False)
            self._connect()

    def _song_fields(self) -> None:
        gr.HTML("<h2>1. Describe the song</h2>")
        self.style = gr.Textbox(label="Style", placeholder="English, warm piano pop, female vocal")
        info = "Leave empty for an instrumental."
        self.lyrics = gr.Textbox(label="Lyrics", info=info, placeholder=LYRICS_HINT, lines=12, max_lines=12)
        with gr.Row():
            length = SYNTHETIC_LENGTH if self.studio.is_synthetic else None
            self.length = gr.Number(length, label="Length (seconds)", placeholder="Any", min_width=110)
            self.bpm = gr.Number(None, label="Tempo (bpm)", placeholder="Any", min_width=110)
            self.key = gr.Dropdown(KEYS, value="", label="Key", min_width=110)
        self.plan = gr.Button("Plan a new score", variant="primary")

    def _score_fields(self) -> None:
        gr.HTML("<h2>2. Check the score, and render it</h2>")
        with gr.Tabs(selected="sheet") as self.tabs:
            with gr.Tab("Sheet music", id="sheet"):
                self.sheet = gr.HTML(markup.no_sheet(), elem_id="sheet")
            with gr.Tab("Edit the score"):
                info = 'Letters are notes, numbers their lengths, z a rest and "Am" a chord. Every bar must stay full.'
                self.score = gr.Textbox(label="Score in ABC", info=info, lines=14, max_lines=14, elem_id="score")
                self.show = gr.Button("Show as sheet music")
            with gr.Tab("Use a MIDI file"):
                self.upload = gr.File(label="MIDI, MusicXML or ABC. It replaces the score.", elem_id="upload")
        with gr.Row(equal_height=True):
            self.takes = gr.Radio(list(range(1, MOST_TAKES + 1)), value=1, label="Takes", min_width=290)
            self.seed = gr.Textbox(label="Seed", placeholder="Random", min_width=100)
            self.render = gr.Button("Render", variant="primary")

    def _take_fields(self) -> None:
        with gr.Row():
            with gr.Column():
                self.a = Player("A", "The newest take, or any earlier song.")
            with gr.Column():
                self.b = Player("B", "Another one, to compare.")
        gr.HTML("<h2>4. Work on take A</h2>")
        with gr.Row():
            with gr.Column():
                self.downloads = gr.File(label="Download", file_count="multiple", interactive=False, elem_id="files")
                self.timed = gr.File(
                    label="Timed lyrics", file_count="multiple", visible=False, interactive=False, elem_id="timed"
                )
                self.time_lyrics = gr.Button("Make timed lyrics")
                self.reopen = gr.Button("Open its words and score in the editor")
            with gr.Column():
                self.section = gr.Dropdown([BY_TIME], value=BY_TIME[1], label="Part to make again")
                with gr.Row():
                    self.start = gr.Number(None, label="From (seconds)", placeholder="The start", min_width=100)
                    self.end = gr.Number(None, label="To (seconds)", placeholder="The end", min_width=100)
                self.retake = gr.Button("Retake")
            with gr.Column():
                self.more_lyrics = gr.Textbox(label="Words for the new part", placeholder="[Chorus] ...", max_lines=6)
                with gr.Row():
                    self.seconds = gr.Number(20, label="Seconds to add", min_width=100)
                    self.keep = gr.Number(None, label="Go on from (seconds)", placeholder="The end", min_width=100)
                self.extend = gr.Button("Extend")

    def _connect(self) -> None:
        self.form = [self.style, self.lyrics, self.length, self.bpm, self.key, self.seed, self.score]
        self.slow = [self.plan, self.render, self.retake, self.extend, self.time_lyrics]
        players = [part for player in (self.a, self.b) for part in (player.name, player.audio, player.summary)]
        of_a = [self.downloads, self.timed, self.section]
        edits = [self.section, self.start, self.end, self.seconds, self.more_lyrics, self.keep]
        shown = [self.tabs, self.sheet, self.upload, self.no_takes, self.with_takes, self.status, self.stop]
        outputs: Any = {*self.form, *self.slow, *players, *of_a, *edits, *shown}
        inputs: set[Any] = {*self.form, *edits, self.takes, self.a.name, self.b.name}
        quiet: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "private", "concurrency_limit": None}
        for event, handler in (
            (self.blocks.load, self.on_load),
            (self.plan.click, self.on_plan),
            (self.render.click, self.on_render),
            (self.retake.click, self.on_retake),
            (self.extend.click, self.on_extend),
            (self.time_lyrics.click, self.on_time_lyrics),
            (self.show.click, self.on_show),
            (self.reopen.click, self.on_reopen),
            (self.a.name.input, self.on_choose_a),
            (self.b.name.input, self.on_choose_b),
        ):
            event(handler, inputs, outputs, **quiet)
        self.upload.upload(self.on_upload, inputs | {self.upload}, outputs, **quiet)
        self.stop.click(self.studio.stop, **quiet)

    def _form(self, values: Updates) -> Form:
        fields: list[Any] = [
            values[field] if isinstance(field, gr.Number) else values[field] or "" for field in self.form
        ]
        return Form(*fields)

    def _answer(self, message: str, *steps: Callable[[], Updates], notes: list[str] | None = None) -> Updates:
        """The steps' updates, and a status with their warnings. One that fails does not hold back the others."""
        updates: Updates = {}
        notes, failed = notes or [], False
        for step in steps:
            try:
                with collecting(notes):
                    updates |= step()
            except StoppedError:
                message = "Stopped. Takes that were finished are kept."
            except Exception as error:
                message, failed = message if failed else explain(error), True
        return updates | {self.status: markup.status(message, notes, failed)}

    def _buttons(self, busy: bool) -> Updates:
        waiting = {button: gr.update(interactive=not busy) for button in self.slow}
        return waiting | {self.stop: gr.update(interactive=busy)}

    def _scored(self, form: Form) -> list[Callable[[], Updates]]:
        """Steps that show a form's score. The old picture goes also if there is no new one."""
        return [
            lambda: {self.sheet: markup.no_sheet("No sheet music: see the message below.")},
            lambda: {self.sheet: markup.sheet(*self.studio.sheet(form)), self.tabs: gr.Tabs(selected="sheet")},
        ]

    def _chosen(self, player: Player, name: str | None) -> list[Callable[[], Updates]]:
        """Steps that empty a player and then load a take into it."""

        def emptied() -> Updates:
            updates = {player.audio: None, player.summary: ""}
            of_a = {self.downloads: None, self.timed: gr.update(value=None, visible=False)}
            return updates | (of_a if player is self.a else {})

        def loaded() -> Updates:
            if name is None:
                return {}
            take = self.studio.take(name)
            updates = {player.audio: take.audio and str(take.audio), player.summary: markup.text(take.summary)}
            of_a = {
                self.downloads: [str(path) for path in take.downloads] or None,
                self.section: gr.update(choices=[BY_TIME, *take.sections], value=BY_TIME[1]),
            }
            return updates | (of_a if player is self.a else {})

        return [emptied, loaded]

    def _compared(self, a: str | None, b: str | None) -> list[Callable[[], Updates]]:
        def lists() -> Updates:
            songs = self.studio.library.listing()
            return {
                self.a.name: gr.update(choices=songs, value=a),
                self.b.name: gr.update(choices=songs, value=b),
                self.no_takes: gr.update(visible=not songs),
                self.with_takes: gr.update(visible=bool(songs)),
            }

        return [lists, *self._chosen(self.a, a), *self._chosen(self.b, b)]

    def _started(self, values: Updates, done: str, action: Callable[..., Any], *arguments: object) -> Iterator[Updates]:
        try:
            operation, future = self.studio.start(action, *arguments)
        except ValueError as error:
            yield {self.status: markup.status(explain(error), failed=True), self.stop: gr.update(interactive=True)}
        else:
            yield from self._followed(values, done, operation, future, sings_form=action == self.studio.render)

    def _followed(
        self, values: Updates, done: str, operation: Operation, future: Future[Any], sings_form: bool = False
    ) -> Iterator[Updates]:
        yield self._buttons(busy=True) | {self.status: markup.progress(*operation.progress())}
        while not wait([future], POLL_SECONDS).done:
            yield {self.status: markup.progress(*operation.progress())}

        def result() -> Updates:
            made = future.result()
            return {self.timed: gr.update(value=list(map(str, made)), visible=True)} if isinstance(made, list) else {}

        steps: list[Callable[[], Updates]] = [result]
        form = self._form(values)
        if operation.score is not None:
            steps += [lambda: {self.score: operation.score}, *self._scored(form._replace(score=operation.score))]
        elif sings_form and operation.saved:
            steps += self._scored(form)
        if operation.saved:
            steps += self._compared(*[*operation.saved, values[self.a.name]][:2])
            done = f"Saved {', '.join(operation.saved)}. Listen under step 3."
        yield self._buttons(busy=False) | self._answer(done, *steps, notes=operation.notes)

    def on_load(self, values: Updates) -> Iterator[Updates]:
        """Shows the newest song, and follows work that was started before the page was opened."""
        newest = next((name for _, name in self.studio.library.listing()), None)
        running = self.studio.running()
        # Gradio first shows an empty number as 0.
        numbers = (self.length, self.bpm, self.start, self.end, self.keep)
        emptied = {number: None for number in numbers if not values[number]}
        yield emptied | self._answer("Describe a song, then plan its score.", *self._compared(newest, None))
        if running:
            yield from self._followed(values, "Done.", *running)

    def on_plan(self, values: Updates) -> Iterator[Updates]:
        done = "The score is ready. Edit it if you like, then press Render."
        yield from self._started(values, done, self.studio.plan, self._form(values))

    def on_render(self, values: Updates) -> Iterator[Updates]:
        yield from self._started(values, "Done.", self.studio.render, self._form(values), values[self.takes])

    def on_retake(self, values: Updates) -> Iterator[Updates]:
        section = None if values[self.section] == BY_TIME[1] else values[self.section]
        span = section, values[self.start], values[self.end]
        yield from self._started(values, "Done.", self.studio.retake, values[self.a.name], *span)

    def on_extend(self, values: Updates) -> Iterator[Updates]:
        more = values[self.seconds], values[self.more_lyrics] or "", values[self.keep]
        yield from self._started(values, "Done.", self.studio.extend, values[self.a.name], *more)

    def on_time_lyrics(self, values: Updates) -> Iterator[Updates]:
        done = "The timed lyrics are ready to download."
        yield from self._started(values, done, self.studio.time_lyrics, values[self.a.name])

    def on_show(self, values: Updates) -> Updates:
        return self._answer("This is the score that Render will use.", *self._scored(self._form(values)))

    def _replaced(self, message: str, make: Callable[[], Form]) -> Updates:
        notes: list[str] = []
        try:
            with collecting(notes):
                form = make()
        except Exception as error:
            return {self.status: markup.status(explain(error), notes, failed=True)}
        steps = self._scored(form) if form.score else [lambda: {self.sheet: markup.no_sheet()}]
        return dict(zip(self.form, form, strict=True)) | self._answer(message, *steps, notes=notes)

    def on_upload(self, values: Updates) -> Updates:
        def imported() -> Form:
            return self._form(values)._replace(
                length=None, bpm=None, key="", score=import_score(Path(values[self.upload]))
            )

        message = "The file is now the score, with its own length, tempo and key. Press Render to hear it."
        return self._replaced(message, imported) | {self.upload: None}

    def on_reopen(self, values: Updates) -> Updates:
        message = "Its style, lyrics and score are in steps 1 and 2, at the top of the page."
        return self._replaced(message, lambda: self.studio.reopen(values[self.a.name]))

    def on_choose_a(self, values: Updates) -> Updates:
        return self._answer("Take A is ready.", *self._chosen(self.a, values[self.a.name]))

    def on_choose_b(self, values: Updates) -> Updates:
        return self._answer("Take B is ready.", *self._chosen(self.b, values[self.b.name]))
