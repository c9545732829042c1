"""Puts the panels on the page, and connects the buttons that start slow work."""

from collections.abc import Callable, Iterator
from functools import partial

import gradio as gr
from gradio.components import Component

from ....common.errors import RequestError
from .. import edits
from ..actions import Studio
from ..form import Form
from ..operation import Operation
from . import markup
from .editor import Editor
from .events import OPTIONS, Trigger, Updates, Values, connect, keep_draft
from .score_panel import ScorePanel
from .status_bar import Answer, StatusBar
from .takes_panel import TakesPanel

POLL_SECONDS = 0.5
SCORE_KEPT = "You edited the score meanwhile, so it was not replaced by the planned one."

Action = Callable[[Operation, Values], object]


class Page:
    def __init__(self, studio: Studio) -> None:
        self.studio = studio
        with gr.Blocks(title="YuE2 Studio", analytics_enabled=False) as self.blocks:
            banner = markup.BANNER if studio.is_synthetic else ""
            gr.HTML(f"<header><h1>YuE2 Studio</h1>{banner}</header>", elem_id="heading")
            with gr.Row():
                with gr.Column(scale=2):
                    self.editor = Editor(studio.is_synthetic)
                with gr.Column(scale=3):
                    self.score = ScorePanel(self.editor, studio.downloads)
            self.takes = TakesPanel(studio)
            self.bar = StatusBar()
            self.operation = gr.State()  # The operation whose progress this page shows.
            self._connect()

    def _connect(self) -> None:
        editor, bar, tools = self.editor, self.bar, self.takes.tools
        for panel in (editor, self.score, self.takes):
            panel.connect(bar)
        keep_draft(self.blocks, editor.draft | self.score.draft | tools.draft)
        connect(self.blocks.load, lambda _: self.takes.show(), [self.operation], self.takes.outputs)
        outputs = [*editor.components, self.score.tabs]
        reopen = bar.answer(tools.reopen.click, self.on_reopen, [*editor.components, self.takes.a], outputs)
        reopen.then(None, js="() => window.scrollTo(0, 0)")
        bar.stop.click(self.studio.stop, **OPTIONS)

        self.actions: dict[gr.Button, Action] = {
            self.score.plan: lambda operation, values: self.studio.plan(operation, editor.read_form(values)),
            editor.render: self.render,
            tools.change: self.change,
            tools.retake: partial(self.edit, edits.retake, [tools.section, tools.start, tools.end]),
            tools.extend: partial(self.edit, edits.extend, [tools.seconds, tools.more_lyrics, tools.keep]),
            tools.time_lyrics: lambda operation, values: self.studio.time_lyrics(operation, values[self.takes.a]),
        }
        inputs = [*editor.components, editor.takes, self.takes.a, tools.section, *tools.draft.values()]
        for button, action in self.actions.items():
            self._connect_slow(button.click, partial(self.on_start, action), inputs)
        self._connect_slow(self.blocks.load, partial(self.show_progress, None), [self.operation])

    def _connect_slow(
        self, trigger: Trigger, handler: Callable[[Values], Iterator[Updates]], inputs: list[Component]
    ) -> None:
        """The end is an event of its own, so that it reads the fields as they are by then."""
        status = [*self.actions, self.bar.stop, self.bar.activity, self.operation]
        work = connect(trigger, handler, inputs, [*status, self.bar.message])
        results = [*self.editor.components, self.score.tabs, *self.takes.outputs]
        connect(work.then, self.on_end, [*self.editor.components, self.takes.a, self.operation], [*status, *results])

    def render(self, operation: Operation, values: Values) -> None:
        self.studio.render(operation, self.editor.read_form(values), values[self.editor.takes])

    def change(self, operation: Operation, values: Values) -> None:
        self.studio.edit(operation, values[self.takes.a], edits.change, self.editor.read_form(values))

    def edit(self, prepare: Callable, fields: list[Component], operation: Operation, values: Values) -> None:
        self.studio.edit(operation, values[self.takes.a], prepare, *(values[field] or "" for field in fields))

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
        yield {self.bar.message: message, self.bar.activity: activity}
        yield from self.show_progress(operation, values)

    def on_end(self, values: Values) -> Updates:
        operation: Operation | None = values[self.operation]
        if operation is None or not operation.finished.is_set():
            return {self.operation: gr.skip()}
        updates, form = self._set_buttons(busy=False) | {self.operation: None}, self.editor.read_form(values)
        notes = list(operation.notes)
        if operation.score is not None and form.score == operation.replaced_score:
            updates |= self.editor.replace(values, form._replace(score=operation.score)) | self.score.show_sheet()
        elif operation.score is not None:
            notes.insert(0, SCORE_KEPT)
        if operation.takes:
            updates |= self.takes.show(*[*operation.takes, operation.original or values[self.takes.a]][:2])
        if operation.files:
            updates |= self.takes.tools.offer(operation.files)
        summary = markup.format_status(operation.summary, operation.failed, markup.LISTEN if operation.takes else "")
        return updates | {self.bar.activity: summary + markup.format_notes(notes)}

    def on_reopen(self, values: Values) -> Answer:
        name = values[self.takes.a]
        updates = self.editor.replace(values, Form.from_song(self.studio.library.open(name))) | self.score.show_sheet()
        return f"The editor has {name}, with its seed: clear that under Options for another performance.", updates
