"""The bar at the bottom of the window: the answer to the last click, and below it the progress of slow work."""

from collections.abc import Callable, Iterable, Iterator

import gradio as gr
from gradio.blocks import Block
from gradio.components import Component
from gradio.events import Dependency

from ....common.errors import collect_warnings
from . import markup
from .events import Trigger, Updates, Values, connect

# A sentence for the bar, which may be empty, and the updates of the page.
Answer = tuple[str, Updates]


class StatusBar:
    """It speaks of the last action alone. `is_busy` says whether slow work is going on, whose progress has to stay."""

    def __init__(self, is_busy: Callable[[], bool]) -> None:
        self.is_busy = is_busy
        with gr.Row(elem_id="bar", elem_classes="small-buttons"):
            # Apart, so that progress never overwrites an error that has not been read.
            with gr.Column(elem_id="status"):
                self.message = gr.HTML(elem_id="message")
                self.activity = gr.HTML(elem_id="activity")
                self.notes = gr.HTML(elem_id="notes")
            self.stop = gr.Button("Stop", variant="stop", size="md", visible=False)
            close = gr.Button("Close", size="md")
        self.outputs = [self.message, self.activity, self.notes]
        close.click(None, None, self.outputs, js="() => ['', '', '']")

    def clear_notes_on(self, changes: list[Trigger]) -> None:
        """Notes are about the song as it was, and would contradict the sheet once the user has changed it."""
        gr.on(changes, None, None, self.notes, js="() => studio.wasEdited() ? '' : undefined", trigger_mode="multiple")

    def answer(
        self,
        trigger: Trigger,
        handler: Callable[[Values], Answer],
        inputs: Iterable[Component],
        outputs: Iterable[Block],
        progress: str = "",
    ) -> Dependency:
        """Connect a handler that needs no model, and show its sentence, its warnings or its error.

        `progress` is shown while it runs.
        """

        def respond(values: Values) -> Updates:
            with collect_warnings() as notes:
                try:
                    sentence, updates = handler(values)
                    message = markup.format_status(sentence)
                except Exception as error:
                    message, updates = markup.format_error(error), {}
            old: Updates = {} if self.is_busy() else {self.activity: ""}
            return updates | old | {self.message: message, self.notes: markup.fold_notes(notes)}

        def respond_slowly(values: Values) -> Iterator[Updates]:
            yield {self.message: markup.format_progress(progress, None)}
            yield respond(values)

        return connect(trigger, respond_slowly if progress else respond, inputs, [*outputs, *self.outputs])
