"""The score: its sheet music, its text, its chords, and where a melody can come from."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import gradio as gr

from ....common.errors import RequestError, collect_warnings
from ....score.formats.reading import is_recording
from ....score.music import Section
from ....score.score import Score
from ....song.changes import section_names
from ..actions import MIX_WITH_CHORDS, Studio
from ..form import Form, format_clock, read_score
from ..imports import IMPORTED, import_file
from ..operation import Operation
from . import markup
from .editor import Editor
from .events import Updates, Values, follow, list_changes, make_button, make_player
from .status_bar import Answer, StatusBar

WHOLE_SCORE = ("The whole score", "")
KINDS = [("By its sound", ""), ("Hum", "hum"), ("Mix", "mix"), ("Mix, with its chords", MIX_WITH_CHORDS)]
CHORDS_HINT = "One chord a bar, repeated until the part is full; or bars between barlines, as in C | G Am | F."
RECORDING_HINT = "A hum, which is any melody alone, replaces the score. A whole mix brings its words too, for a cover."
STALE_HINT = "This score is the last song's, and Render will write a new one. Edit it or keep it, and it stays."


def offer_sections(first: tuple[str, str], sections: Mapping[str, Section], chosen: str | None) -> object:
    """An update for a list of sections, with labels such as "chorus 2 (1:10 to 1:32)". The choice stays if it can."""
    choices = [
        (f"{name} ({format_clock(one.start)} to {format_clock(one.end)})", name) for name, one in sections.items()
    ]
    if chosen and chosen not in sections:
        return gr.update(choices=[first, *choices], value=first[1])
    return gr.update(choices=[first, *choices])


def _make_kind_field() -> gr.Radio:
    return gr.Radio(KINDS, value="", label="Recording kind", min_width=300, scale=3)


class ScorePanel:
    def __init__(self, editor: Editor, studio: Studio) -> None:
        self.editor, self.studio = editor, studio
        with gr.Tabs(selected="sheet", elem_id="score-tabs") as self.tabs:
            with gr.Tab("Sheet", id="sheet"):
                self.sheet = gr.HTML(markup.NO_SHEET, elem_id="sheet")
            with gr.Tab("Edit", id="edit"):
                editor.score.render()
                self.fault = gr.HTML(elem_id="score-fault")
            with gr.Tab("Chords", id="chords"):
                self.section = gr.Radio([WHOLE_SCORE], value="", label="Part of the score", elem_id="score-part")
                self.chords = gr.Textbox(label="New chords", info=CHORDS_HINT, placeholder="C G Am F")
                with gr.Row(elem_classes="small-buttons"):
                    self.set_chords = make_button("Use these chords")
                    self.harmonize = make_button("Find chords for bars without any")
            with gr.Tab("Audio", id="audio"):
                gr.HTML(RECORDING_HINT)
                self.recording = gr.Audio(
                    sources=["microphone", "upload"], type="filepath", show_label=False, buttons=[], elem_id="recording"
                )
                with gr.Row():
                    self.kind = _make_kind_field()
                    self.bpm = gr.Textbox(label="Its tempo", placeholder="Guessed", max_lines=1, min_width=100)
                self.use_recording = gr.Button("Use the recording")
            with gr.Tab("File", id="file"):
                with gr.Row():
                    self.file_kind = _make_kind_field()
                    self.track = gr.Textbox(label="Melody track", placeholder="Guessed", max_lines=1, min_width=100)
                self.file = gr.File(label="MIDI, MusicXML, ABC or a recording", elem_id="upload")
        with gr.Row(elem_classes="small-buttons"):
            self.plan = make_button("Plan a new score")
            self.keep = make_button("Keep the last score", visible=False)
            self.hear = make_button("Hear the score", visible=False)
            self.fit = make_button("Fit it to the lyrics", visible=False)
            self.clear = make_button("Clear the score", visible=False)
        self.preview = make_player("preview")
        self.draft = {"chords": self.chords, "hum_bpm": self.bpm}
        self.recording_inputs = [self.recording, self.kind, self.bpm, self.file, self.file_kind]

    def connect(self, bar: StatusBar) -> None:
        editor = self.editor
        outputs = [*editor.components, self.tabs]
        bar.answer(self.set_chords.click, self.on_set_chords, [*editor.components, self.section, self.chords], outputs)
        bar.answer(self.harmonize.click, self.on_harmonize, [*editor.components, self.section], outputs)
        self.uploaded = bar.answer(self.file.upload, self.on_file, [*editor.components, self.file, self.track], outputs)
        for button, handler in ((self.keep, self.on_keep), (self.fit, self.on_fit), (self.clear, self.on_clear)):
            bar.answer(button.click, handler, editor.components, outputs)
        bar.answer(self.hear.click, self.on_hear, editor.components, [self.preview])
        music = [
            editor.score,
            editor.score_origin,
            editor.length,
            editor.bpm,
            editor.key,
            editor.lyrics,
            editor.verbatim,
        ]
        views = [self.sheet, self.fault, self.section, self.keep, self.hear, self.fit, self.clear]
        follow([*music, editor.style], self.on_form_change, views, [self.section])
        # The sound is that of the score as it was.
        hide = "() => ({__type__: 'update', value: null, visible: false})"
        gr.on(list_changes(music), None, None, self.preview, js=hide)

    def show_sheet(self) -> Updates:
        return {self.tabs: gr.Tabs(selected="sheet")}

    def on_form_change(self, values: Values) -> Updates:
        """The sheet always shows what Render would sing, or why it could not."""
        form, sections = self.editor.read_form(values), None
        sheet, fault = markup.NO_SHEET, ""
        if form.has_stale_plan:
            sheet, fault = markup.STALE_PLAN, markup.format_notes([STALE_HINT])
        try:
            if not form.needs_plan:
                with collect_warnings() as notes:
                    sheet = markup.draw_sheet(form.fit_score(self.studio.defaults))
                sheet += markup.format_notes(notes)
        except Exception as error:
            fault = markup.format_error(error)
            sheet = f'<div class="sheet empty">{fault}</div>'
        with suppress(RequestError):  # While a score is being typed, its sections stay as they were.
            score = form.lay_out_score() if form.score.strip() else None
            sections = {} if score is None else dict(zip(section_names(score), score.sections, strict=True))
        return {
            self.sheet: sheet,
            self.fault: fault,
            self.section: gr.skip()
            if sections is None
            else offer_sections(WHOLE_SCORE, sections, values[self.section]),
            self.keep: gr.update(visible=form.has_stale_plan),
            self.hear: gr.update(visible=not form.needs_plan),
            self.fit: gr.update(visible=not form.needs_plan and bool(form.lyrics.strip())),
            self.clear: gr.update(visible=not form.needs_plan),
        }

    def show_form(self, values: Values, form: Form) -> Updates:
        return self.editor.replace(values, form) | self.show_sheet()

    def _set_score(self, values: Values, score: Score) -> Updates:
        return self.show_form(values, self.editor.read_form(values)._replace(score=score.to_abc()))

    def _find_section(self, values: Values, score: Score) -> int | None:
        if (name := values[self.section]) and name not in section_names(score):
            raise RequestError(f"the score no longer has a section {name!r:.40}; choose another part")
        return section_names(score).index(name) if name else None

    def on_set_chords(self, values: Values) -> Answer:
        score = self.editor.read_form(values).lay_out_score()  # Chords are typed for the bars and the key of the sheet.
        changed = score.with_chords(values[self.chords] or "", self._find_section(values, score))
        return f"The new chords are in: {values[self.section] or 'the whole score'}.", self._set_score(values, changed)

    def on_harmonize(self, values: Values) -> Answer:
        form = self.editor.read_form(values)
        # A bare tune stays one if it can, so that it is still laid out for the next words.
        score = form.lay_out_score() if values[self.section] else read_score(form.score)
        if (changed := score.harmonize(self._find_section(values, score))) == score:
            return "Every bar of that part has a chord already.", {}
        return "The score has chords that fit its melody.", self._set_score(values, changed)

    def on_fit(self, values: Values) -> Answer:
        form = self.editor.read_form(values)
        score = read_score(form.score)
        if (fitted := score.fit(form.read_words())) is score:
            return "The score fits the lyrics already.", {}
        return "The score is laid out for the lyrics. Undo brings yours back.", self._set_score(values, fitted)

    def on_keep(self, values: Values) -> Answer:
        form = self.editor.read_form(values)._replace(score_origin="")
        return "The score stays until you clear it.", self.show_form(values, form)

    def on_clear(self, values: Values) -> Answer:
        form = self.editor.read_form(values)._replace(score="", score_origin="")
        return "Render will write a new score. Undo brings this one back.", self.show_form(values, form)

    def has_uploaded_recording(self, values: Values) -> bool:
        return bool(values[self.file]) and is_recording(Path(values[self.file]["path"]))

    def on_file(self, values: Values) -> Answer:
        if self.has_uploaded_recording(values):
            return "", {}  # It is slow work, which starts next.
        upload = self.studio.downloads.find_upload(values[self.file])
        form = import_file(self.editor.read_form(values), upload, values[self.track] or "")
        return IMPORTED, self.show_form(values, form)

    def import_upload(self, operation: Operation, values: Values) -> None:
        upload = self.studio.downloads.find_upload(values[self.file])
        self.studio.import_recording(operation, self.editor.read_form(values), upload, values[self.file_kind])

    def import_recording(self, operation: Operation, values: Values) -> None:
        if not values[self.recording]:
            raise RequestError("record or upload something first")
        form, upload = self.editor.read_form(values), self.studio.downloads.find_upload(values[self.recording])
        self.studio.import_recording(operation, form, upload, values[self.kind], values[self.bpm] or "")

    def on_hear(self, values: Values) -> Answer:
        with collect_warnings():  # They are under the sheet.
            score = self.editor.read_form(values).fit_score(self.studio.defaults)
        sound = score.save(self.studio.downloads.folder / "score.flac", overwrite=True)
        return "", {self.preview: gr.update(value=str(sound), visible=True, autoplay=True)}
