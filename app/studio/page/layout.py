"""Puts the panels on the page, and connects the buttons that start slow work."""

from collections.abc import Callable, Iterator
from functools import partial

import gradio as gr
from gradio.components import Component

from .. import edits
from ..actions import Studio
from ..form import Form
from ..operation import Action, Operation, explain
from . import markup
from .editor import Editor
from .events import OPTIONS, Trigger, Updates, Values, connect, keep_draft
from .score_panel import ScorePanel
from .status_bar import Answer, StatusBar
from .takes_panel import TakesPanel

POLL_SECONDS = 0.5
SCORE_KEPT = "You edited the score meanwhile, so it was not replaced by the planned one."


class Page:
    def __init__(self, studio: Studio) -> None:
        self.studio = studio
        with gr.Blocks(title="YuE2 Studio", analytics_enabled=False) as self.blocks:
            gr.HTML(markup.heading(studio.is_synthetic), elem_id="heading")
            with gr.Row():
                with gr.Column(scale=2):
                    self.editor = Editor(studio.is_synthetic)
                with gr.Column(scale=3):
                    self.score = ScorePanel(self.editor, studio.downloads)
            self.takes = TakesPanel(studio)
            self.bar = StatusBar()
            self.followed = gr.State()  # The operation whose progress this page shows.
            self._connect()

    def _connect(self) -> None:
        editor, bar, tools = self.editor, self.bar, self.takes.tools
        for panel in (editor, self.score, self.takes):
            panel.connect(bar)
        keep_draft(self.blocks, editor.draft | self.score.draft | tools.draft)
        connect(self.blocks.load, lambda _: self.takes.show(), [self.followed], self.takes.outputs)
        opened = bar.answer(
            tools.reopen.click, self.on_reopen, [*editor.inputs, self.takes.a], [*editor.outputs, self.score.tabs]
        )
        opened.then(None, js="() => window.scrollTo(0, 0)")
        bar.stop.click(self.studio.stop, **OPTIONS)

        self.actions: dict[gr.Button, Callable[[Values], Action]] = {
            self.score.plan: self.plan,
            editor.render: self.render,
            tools.change: self.change,
            tools.retake: self.retake,
            tools.extend: self.extend,
            tools.time_lyrics: self.time_lyrics,
        }
        inputs = [*editor.inputs, editor.takes, self.takes.a, tools.section, *tools.draft.values()]
        for button, action in self.actions.items():
            self._connect_slow(button.click, partial(self.on_start, action), inputs)
        self._connect_slow(self.blocks.load, self.on_load, [self.followed])

    def _connect_slow(
        self, trigger: Trigger, handler: Callable[[Values], Iterator[Updates]], inputs: list[Component]
    ) -> None:
        """The end is an event of its own, so that it reads the fields as they are by then."""
        status = [*self.actions, self.bar.stop, self.bar.activity, self.followed]
        following = connect(trigger, handler, inputs, [*status, self.bar.message])
        results = [*self.editor.outputs, self.score.tabs, *self.takes.outputs]
        connect(following.then, self.on_end, [*self.editor.inputs, self.takes.a, self.followed], [*status, *results])

    def plan(self, values: Values) -> Action:
        return partial(self.studio.plan, form=self.editor.form(values))

    def render(self, values: Values) -> Action:
        return partial(self.studio.render, form=self.editor.form(values), takes=values[self.editor.takes])

    def change(self, values: Values) -> Action:
        ask = partial(edits.change, form=self.editor.form(values))
        return partial(self.studio.edit, name=values[self.takes.a], ask=ask)

    def retake(self, values: Values) -> Action:
        tools = self.takes.tools
        section = int(values[tools.section]) if values[tools.section] else None
        ask = partial(edits.retake, section=section, start=values[tools.start] or "", end=values[tools.end] or "")
        return partial(self.studio.edit, name=values[self.takes.a], ask=ask)

    def extend(self, values: Values) -> Action:
        tools = self.takes.tools
        seconds, lyrics, keep = (values[field] or "" for field in (tools.seconds, tools.more_lyrics, tools.keep))
        ask = partial(edits.extension, seconds=seconds, lyrics=lyrics, keep=keep)
        return partial(self.studio.edit, name=values[self.takes.a], ask=ask)

    def time_lyrics(self, values: Values) -> Action:
        return partial(self.studio.time_lyrics, name=values[self.takes.a])

    def _buttons(self, busy: bool) -> Updates:
        updates: Updates = {button: gr.update(interactive=not busy) for button in self.actions}
        return updates | {self.bar.stop: gr.update(visible=busy)}

    def _unchanged(self) -> Updates:
        """Gradio does not take an empty dict for this."""
        return {self.followed: gr.skip()}

    def _progress(self, operation: Operation) -> Iterator[Updates]:
        yield self._buttons(busy=True) | {self.followed: operation}
        while not operation.finished.is_set():
            yield {self.bar.activity: markup.progress(*operation.progress())}
            operation.finished.wait(POLL_SECONDS)

    def on_load(self, values: Values) -> Iterator[Updates]:
        """Follows work that was started before the page was opened."""
        running = self.studio.running()
        yield from self._progress(running) if running else [self._unchanged()]

    def on_start(self, action: Callable[[Values], Action], values: Values) -> Iterator[Updates]:
        operation: Operation | None
        try:
            operation, message = self.studio.start(action(values)), ""
        except ValueError as error:  # Another page is at work, and this one follows it.
            operation, message = self.studio.running(), markup.status(explain(error), failed=True)
        yield {self.bar.message: message, self.bar.activity: markup.progress("Starting", None) if operation else ""}
        if operation is not None:
            yield from self._progress(operation)

    def on_end(self, values: Values) -> Updates:
        operation: Operation | None = values[self.followed]
        if operation is None or not operation.finished.is_set():
            return self._unchanged()
        updates, form = self._buttons(busy=False) | {self.followed: None}, self.editor.form(values)
        notes = list(operation.notes)
        if operation.score is not None and form.score == operation.replaced_score:
            updates |= self.editor.replace(values, form._replace(score=operation.score)) | self.score.show_sheet()
        elif operation.score is not None:
            notes.insert(0, SCORE_KEPT)
        if operation.saved:
            updates |= self.takes.show(*[*operation.saved, operation.original or values[self.takes.a]][:2])
        if operation.files:
            updates |= self.takes.tools.offer(operation.files)
        summary = markup.status(operation.summary, operation.failed, markup.LISTEN if operation.saved else "")
        return updates | {self.bar.activity: summary + markup.notes(notes)}

    def on_reopen(self, values: Values) -> Answer:
        name = values[self.takes.a]
        updates = self.editor.replace(values, Form.of(self.studio.library.open(name))) | self.score.show_sheet()
        return f"The editor has {name}, with its seed: clear that under Options for another performance.", updates
