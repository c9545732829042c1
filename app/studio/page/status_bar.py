"""The bar at the bottom of the window: the answer to the last click, and below it the progress of slow work."""

from collections.abc import Callable, Iterable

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
    def __init__(self) -> None:
        with gr.Row(elem_id="bar", elem_classes="small-buttons"):
            # Two components, so that progress never overwrites an error that has not been read.
            with gr.Column(elem_id="status"):
                self.message = gr.HTML(elem_id="message")
                self.activity = gr.HTML(elem_id="activity")
            self.stop = gr.Button("Stop", variant="stop", size="md", visible=False)
            close = gr.Button("Close", size="md")
        close.click(None, None, [self.message, self.activity], js="() => ['', '']")

    def answer(
        self,
        trigger: Trigger,
        handler: Callable[[Values], Answer],
        inputs: Iterable[Component],
        outputs: Iterable[Block],
    ) -> Dependency:
        """Connect a quick handler, and show its sentence, its warnings or its error."""

        def respond(values: Values) -> Updates:
            with collect_warnings() as notes:
                try:
                    sentence, updates = handler(values)
                    message = markup.format_status(sentence)
                except Exception as error:
                    message, updates = markup.format_error(error), {}
            return updates | {self.message: message + markup.format_notes(notes)}

        return connect(trigger, respond, inputs, [*outputs, self.message])
