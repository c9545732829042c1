"""The fields of the song that is being written, and the way back when a button replaces some of them."""

import json
from collections.abc import Iterable
from functools import partial
from typing import Any

import gradio as gr
from gradio.components import Component

from ....common.errors import RequestError
from ....lyrics.tidying import check_lyrics, tidy_lyrics
from ....score.theory import MAJOR_KEYS, MINOR_KEYS
from ..actions import MOST_TAKES
from ..examples import EXAMPLES
from ..form import HIDDEN_FIELDS, Form
from . import markup
from .events import Updates, Values, follow, list_changes, make_button
from .status_bar import Answer, StatusBar

SYNTHETIC_LENGTH = "0:15"
UNDO_STEPS = 20
KEYS = [
    ("Any", ""),
    *((f"{key} major", key) for key in MAJOR_KEYS),
    *((f"{key[:-1]} minor", key) for key in MINOR_KEYS),
]
LYRICS_HINT = "[Verse]\nThe harbour folds its chairs away\n\n[Chorus]\nHold the last ferry"
SCORE_HINT = 'Letters are notes, numbers their lengths, z a rest and "Am" a chord. Every bar must stay full.'
VERBATIM_HINT = "As the official code does it: the lyrics are sung as typed, and long songs are cut and have seams."


def label_options(form: Form, takes: int) -> str:
    """The closed accordion says what is set in it."""
    settings = {"title": form.title[:30], "length": form.length, "tempo": form.bpm, "key": form.key, "seed": form.seed}
    chosen = [f"{name} {value}" for name, value in settings.items() if value.strip()]
    if takes != 1:
        chosen.append(f"{takes} takes")
    if form.verbatim:
        chosen.append("verbatim")
    return f"Options: {', '.join(chosen)}" if chosen else "Options"


def _list_shown(fields: Iterable[str]) -> list[str]:
    return [name for name in fields if name not in HIDDEN_FIELDS]


class Editor:
    def __init__(self, is_synthetic: bool) -> None:
        self.style = gr.Textbox(label="Style", placeholder="English, warm piano pop, female vocal", max_lines=3)
        info = "Leave empty for an instrumental."
        self.lyrics = gr.Textbox(
            label="Lyrics", info=info, placeholder=LYRICS_HINT, lines=13, max_lines=13, elem_id="lyrics"
        )
        self.render = gr.Button("Render", variant="primary")
        self.change = gr.Button("Sing the changes", visible=False)
        with gr.Row(elem_classes="small-buttons", elem_id="examples") as self.example_row:
            gr.HTML("Or start from an example:")
            self.examples = {make_button(name): example for name, example in EXAMPLES.items()}
        with gr.Row(elem_classes="small-buttons"):
            self.tidy = make_button("Tidy the lyrics", visible=False)
            self.undo = make_button("Undo", visible=False)
        self.lyrics_notes = gr.HTML(elem_id="lyrics-notes")
        length = SYNTHETIC_LENGTH if is_synthetic else ""
        with gr.Accordion(label_options(Form(length=length), 1), open=False, elem_id="options") as self.options:
            self.title = gr.Textbox(label="Title", placeholder="None", max_lines=1)
            with gr.Row():
                self.length = gr.Textbox(length, label="Length (m:ss)", placeholder="Any", max_lines=1, min_width=130)
                self.bpm = gr.Textbox(label="Tempo (bpm)", placeholder="Any", max_lines=1, min_width=130)
                self.key = gr.Dropdown(KEYS, value="", label="Key", min_width=130)
                self.seed = gr.Textbox(label="Seed", placeholder="Random", max_lines=1, min_width=130)
            self.takes = gr.Radio(list(range(1, MOST_TAKES + 1)), value=1, label="Takes")
            self.verbatim = gr.Checkbox(label="Verbatim", info=VERBATIM_HINT)
        self.score_origin, self.original = (gr.Textbox(visible="hidden") for _ in HIDDEN_FIELDS)
        # The score panel puts this one on the page.
        self.score = gr.Textbox(
            label="Score in ABC", info=SCORE_HINT, lines=15, max_lines=15, elem_id="score", render=False
        )
        # A JSON list of the values that buttons have replaced. It is a field so that it is kept with the draft.
        self.history = gr.Textbox("[]", visible="hidden")
        self.fields: dict[str, Component] = {name: getattr(self, name) for name in Form._fields}
        self.components = [*self.fields.values(), self.history]
        self.draft = self.fields | {"takes": self.takes, "history": self.history}

    def connect(self, bar: StatusBar) -> None:
        for button, example in self.examples.items():
            bar.answer(button.click, partial(self.on_example, *example), self.components, self.components)
        bar.answer(self.tidy.click, self.on_tidy, self.components, self.components)
        bar.answer(self.undo.click, self.on_undo, self.components, self.components)
        hints = [self.example_row, self.tidy, self.undo, self.lyrics_notes, self.options, self.change]
        follow(list(self.draft.values()), self.on_typing, hints)
        bar.clear_notes_on(list_changes(self.draft.values()))
        self.score.change(None, self.score, js="text => studio.numberLines(text)", trigger_mode="multiple")

    def read_form(self, values: Values) -> Form:
        """The fields that are not among the handler's inputs are empty."""
        return Form(**{name: values[field] for name, field in self.fields.items() if values.get(field)})

    def _swap(self, values: Values, new: dict[str, Any]) -> tuple[Updates, list[dict[str, Any]]]:
        """Updates that put `new` into the fields; and a step for Undo with what they held, unless they were empty."""
        old = self.read_form(values)._asdict()
        displaced = {name: old[name] for name, value in new.items() if value != old[name]}
        updates: Updates = {self.fields[name]: new[name] for name in displaced}
        return updates, [displaced] if any(str(old[name] or "").strip() for name in _list_shown(displaced)) else []

    def _add_steps(self, values: Values, steps: list[dict[str, Any]]) -> Updates:
        return {self.history: json.dumps([*json.loads(values[self.history]), *steps][-UNDO_STEPS:])}

    def replace(self, values: Values, new: Form) -> Updates:
        """Updates that put `new` into the fields, in a way that can be undone."""
        updates, step = self._swap(values, new._asdict())
        return updates | self._add_steps(values, step)

    def merge(self, values: Values, before: Form, after: Form) -> tuple[Updates, list[str]]:
        """Updates for what slow work has changed, and notes. What the user has typed meanwhile stays."""
        now, old = self.read_form(values)._asdict(), before._asdict()
        new = {name: value for name, value in after._asdict().items() if value not in (old[name], now[name])}
        held = {name: new.pop(name) for name in [*new] if now[name] != old[name]}
        if "score" in held and "score_origin" in new:
            held["score_origin"] = new.pop("score_origin")
        updates, step = self._swap(values, new)
        if not (edited := " and the ".join(_list_shown(held))):
            return updates | self._add_steps(values, step), []
        note = f"You edited the {edited} meanwhile, so your version stays. Undo puts in the new one."
        return updates | self._add_steps(values, [*step, held]), [note]

    def on_typing(self, values: Values) -> Updates:
        form = self.read_form(values)
        try:
            faults = check_lyrics(form.lyrics) if form.lyrics.strip() and not form.verbatim else []
        except RequestError as error:
            faults = [str(error)]
        return {
            self.example_row: gr.update(visible=not (form.style or form.lyrics)),
            self.tidy: gr.update(visible=bool(faults)),
            self.undo: gr.update(visible=values[self.history] != "[]"),
            self.change: gr.update(value=f"Sing the changes to {form.original}", visible=bool(form.original)),
            self.lyrics_notes: markup.format_notes(faults),
            self.options: gr.update(label=label_options(form, values[self.takes])),
        }

    def on_example(self, style: str, lyrics: str, values: Values) -> Answer:
        return "", self.replace(values, self.read_form(values)._replace(style=style, lyrics=lyrics))

    def on_tidy(self, values: Values) -> Answer:
        form = self.read_form(values)
        if (tidy := tidy_lyrics(form.lyrics)).strip() == form.lyrics.strip():
            return "What is left has to be changed by hand.", {}
        return "The lyrics are tidied. Undo brings yours back.", self.replace(values, form._replace(lyrics=tidy))

    def on_undo(self, values: Values) -> Answer:
        """What Undo displaces becomes the oldest step, so that pressing on brings it round again."""
        *older, last = json.loads(values[self.history])
        updates, step = self._swap(values, last)
        return f"Put back: {', '.join(_list_shown(last))}.", updates | {self.history: json.dumps([*step, *older])}
