"""How the page's events are connected to their handlers."""

import json
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import gradio as gr
from gradio.blocks import Block
from gradio.components import Component
from gradio.events import Dependency

# The value of each of a handler's inputs; and a new value, or a `gr.update`, for some of its outputs.
Values = dict[Block, Any]
Updates = dict[Block, object]
Trigger = Callable[..., Dependency]

# Without `preprocess`, Gradio does not refuse a choice that its list has lost, as when a take's folder is removed or
# the server restarts. The handlers look up what they are given themselves.
OPTIONS: dict[str, Any] = {
    "preprocess": False,
    "show_progress": "hidden",
    "api_visibility": "private",
    "concurrency_limit": None,
}


def connect(
    trigger: Trigger, handler: Callable[[Values], object], inputs: Iterable[Component], outputs: Iterable[Block]
) -> Dependency:
    return trigger(handler, set(inputs), set(outputs), **OPTIONS)


def list_changes(fields: Iterable[Component]) -> list[Trigger]:
    return [field.change for field in fields]  # type: ignore[attr-defined]


def follow(
    fields: Sequence[Component],
    handler: Callable[[Values], Updates],
    outputs: Iterable[Block],
    more_inputs: Iterable[Component] = (),
) -> None:
    """Keep `outputs` in step with `fields`, whether the user or another handler changes those."""
    changes = list_changes(fields)
    gr.on(changes, handler, {*fields, *more_inputs}, set(outputs), trigger_mode="always_last", **OPTIONS)


class Signal:
    """Asks for a part of the page to be drawn again.

    Replies can arrive in any order, so a part that several handlers bear on is drawn by one alone. That one runs
    once at a time, and again if it was asked meanwhile, so the part ends up as the page last had it.
    """

    def __init__(self) -> None:
        self.field = gr.Textbox(visible="hidden")

    def send(self) -> Updates:
        return {self.field: secrets.token_hex(4)}

    def connect(
        self,
        handler: Callable[[Values], Updates],
        inputs: Iterable[Component],
        outputs: Iterable[Block],
        *more: Trigger,
    ) -> None:
        """`more` are other events that ask for it."""
        gr.on([self.field.change, *more], handler, set(inputs), set(outputs), trigger_mode="always_last", **OPTIONS)


def keep_draft(blocks: gr.Blocks, fields: Mapping[str, Component]) -> None:
    """Keep the fields' values in the browser's storage, under these names, and fill them in when the page opens."""
    names, inputs = json.dumps(list(fields)), list(fields.values())
    changes = list_changes(inputs)
    blocks.load(None, inputs, inputs, js=f"(...values) => studio.restoreDraft({names}, values)")
    gr.on(changes, None, inputs, js=f"(...values) => studio.saveDraft({names}, values)", trigger_mode="multiple")


def make_player(name: str) -> gr.Audio:
    """A hidden audio player, which pauses the others when it starts."""
    audio = gr.Audio(
        show_label=False, interactive=False, buttons=[], visible=False, elem_id=name, elem_classes="player"
    )
    audio.play(None, js=f"() => studio.pauseOthers('{name}')")
    return audio


def make_button(label: str, visible: bool = True) -> gr.Button:
    return gr.Button(label, size="md", visible=visible)
