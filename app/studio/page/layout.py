"""Puts the panels on the page, and connects the buttons that start slow work."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import gradio as gr
from gradio.components import Component

from ....common.errors import RequestError
from .. import edits
from ..actions import Studio
from ..form import Form
from ..imports import IMPORTED, import_take
from ..operation import Operation
from . import markup
from .editor import Editor
from .events import OPTIONS, Trigger, Updates, Values, connect, keep_draft
from .score_panel import ScorePanel
from .status_bar import Answer, StatusBar
from .takes_panel import TakesPanel

POLL_SECONDS = 0.5

Action = Callable[[Operation, Values], object]


class Page:
    def __init__(self, studio: Studio) -> None:
        self.studio = studio
        with gr.Blocks(title="YuE2 Studio", analytics_enabled=False) as self.blocks:
            banner = markup.BANNER if studio.is_synthetic else ""
            gr.HTML(f"<header><h1>YuE2 Studio</h1>{banner}</header>", elem_id="heading")
            with gr.Row():
                with gr.Column(scale=2, elem_id="editor"):
                    self.editor = Editor(studio.is_synthetic)
                with gr.Column(scale=3):
                    self.score = ScorePanel(self.editor, studio)
            self.takes = TakesPanel(studio)
            self.bar = StatusBar(lambda: studio.current is not None)
            self.operation = gr.State()  # The operation whose progress this page shows.
            self._connect()

    def _connect(self) -> None:
        editor, bar, tools = self.editor, self.bar, self.takes.tools
        for panel in (editor, self.score, self.takes):
            panel.connect(bar)
        keep_draft(self.blocks, editor.draft | self.score.draft | tools.draft)
        connect(self.blocks.load, lambda _: self.takes.show(), [self.operation], self.takes.outputs)
        outputs = [*editor.components, self.score.tabs]
        for button, handler in ((tools.reopen, self.on_reopen), (tools.use_score, self.on_use_score)):
            opened = bar.answer(button.click, handler, [*editor.components, self.takes.shown], outputs)
            opened.then(None, js="() => window.scrollTo(0, 0)")
        bar.stop.click(self.studio.stop, **OPTIONS)

        self.actions: dict[gr.Button, Action] = {
            self.score.plan: lambda operation, values: self.studio.plan(operation, editor.read_form(values)),
            self.score.use_recording: self.score.import_recording,
            editor.render: self.render,
            editor.change: lambda operation, values: self.studio.change(operation, editor.read_form(values)),
            tools.retake: partial(self.edit, edits.retake, tools.retake_fields),
            tools.extend: partial(self.edit, edits.extend, tools.extend_fields),
            tools.time_lyrics: lambda operation, values: self.studio.time_lyrics(operation, values[self.takes.shown]),
        }
        inputs = [*editor.components, editor.takes, *self.score.recording_inputs, self.takes.shown]
        inputs += [*tools.retake_fields, *tools.extend_fields]
        for button, action in self.actions.items():
            self._connect_slow(button.click, partial(self.on_start, action), inputs)
        self._connect_slow(self.score.uploaded.then, self.on_upload, inputs, self.score.file)
        self._connect_slow(self.blocks.load, partial(self.show_progress, None), [self.operation])

    def _connect_slow(
        self,
        trigger: Trigger,
        handler: Callable[[Values], Iterator[Updates]],
        inputs: list[Component],
        *more: Component,
    ) -> None:
        """The end is an event of its own, so that it reads the fields as they are by then. `more` are outputs."""
        status = [*self.actions, self.bar.stop, *self.bar.outputs, self.operation]
        work = connect(trigger, handler, inputs, [*status, *more])
        results = [*self.editor.components, self.score.tabs, *self.takes.outputs]
        connect(
            work.then, self.on_end, [*self.editor.components, *self.takes.inputs, self.operation], [*status, *results]
        )

    def render(self, operation: Operation, values: Values) -> None:
        self.studio.render(operation, self.editor.read_form(values), values[self.editor.takes])

    def edit(self, prepare: Callable, fields: Sequence[Component], operation: Operation, values: Values) -> None:
        typed = ("" if values[field] is None else values[field] for field in fields)
        self.studio.edit(operation, values[self.takes.shown], prepare, *typed)

    def _set_buttons(self, busy: bool) -> Updates:
        updates: Updates = {button: gr.update(interactive=not busy) for button in self.actions}
        return updates | {self.bar.stop: gr.update(visible=busy)}

    def show_progress(self, operation: Operation | None, values: Values) -> Iterator[Updates]:
        """Without `operation`, follows the work that another page has started, if there is any."""
        operation = operation or self.studio.current
        # Gradio does not take an empty dict for "no change".
        yield self._set_buttons(busy=True) | {self.operation: operation} if operation else {self.operation: gr.skip()}
        while operation and not operation.finished.is_set():
            progress = ("Stopping", None) if operation.stopped else operation.progress
            yield {self.bar.activity: markup.format_progress(*progress)}
            operation.finished.wait(POLL_SECONDS)

    def on_start(self, action: Action, values: Values) -> Iterator[Updates]:
        try:
            operation, message = self.studio.start(lambda operation: action(operation, values)), ""
        except RequestError as error:  # Another page is at work.
            operation, message = None, markup.format_error(error)
        activity = markup.format_progress("Starting", None) if operation else ""
        yield {self.bar.message: message, self.bar.activity: activity, self.bar.notes: ""}
        yield from self.show_progress(operation, values)

    def on_upload(self, values: Values) -> Iterator[Updates]:
        yield {self.score.file: None}  # Ready for the next file, also after a bad one.
        if self.score.has_uploaded_recording(values):
            yield from self.on_start(self.score.import_upload, values)

    def on_end(self, values: Values) -> Updates:
        operation: Operation | None = values[self.operation]
        if operation is None or not operation.finished.is_set():
            return {self.operation: gr.skip()}
        updates = self._set_buttons(busy=False) | {self.operation: None} | self.takes.list_files.send()
        notes: list[str] = []
        if operation.forms is not None:
            merged, notes = self.editor.merge(values, *operation.forms)
            updates |= merged | (self.score.show_sheet() if self.editor.score in merged else {})
        if operation.takes:
            updates |= self.takes.show_new(values, operation.takes, operation.original)
        summary = markup.format_status(operation.summary, operation.failed, markup.LISTEN if operation.takes else "")
        return updates | {self.bar.activity: summary, self.bar.notes: markup.fold_notes(notes + operation.notes)}

    def on_reopen(self, values: Values) -> Answer:
        name = values[self.takes.shown]
        updates = self.score.show_form(values, Form.from_song(self.studio.library.open(name), name))
        return f"The editor has {name}, with its seed: clear that under Options for another performance.", updates

    def on_use_score(self, values: Values) -> Answer:
        form = import_take(self.editor.read_form(values), self.studio.library.open(values[self.takes.shown]))
        return IMPORTED, self.score.show_form(values, form)
