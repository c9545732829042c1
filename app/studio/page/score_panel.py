"""The score: its sheet music, its text, its chords, and where a melody can come from."""

from contextlib import suppress
from pathlib import Path

import gradio as gr

from ....common.errors import RequestError, collect_warnings
from ....score.score import Score
from ....song.changes import section_names
from ..downloads import Downloads
from ..form import format_clock, import_score, read_score
from . import markup
from .editor import Editor
from .events import Updates, Values, follow, make_button, make_player
from .status_bar import Answer, StatusBar

WHOLE_SCORE = ("The whole score", "")
CHORDS_HINT = "One chord a bar, repeated until the part is full; or bars between barlines, as in C | G Am | F."
HUM_HINT = "Hum, sing or play the melody alone, without a backing track. It replaces the score."


def list_sections(score: Score | None) -> list[tuple[str, str]]:
    """Choices for a dropdown, with labels such as "chorus 2 (1:10 to 1:32)"."""
    sections = [] if score is None else zip(section_names(score), score.sections, strict=True)
    return [
        (f"{name} ({format_clock(section.start)} to {format_clock(section.end)})", str(index))
        for index, (name, section) in enumerate(sections)
    ]


class ScorePanel:
    def __init__(self, editor: Editor, downloads: Downloads) -> None:
        self.editor, self.downloads = editor, downloads
        with gr.Tabs(selected="sheet", elem_id="score-tabs") as self.tabs:
            with gr.Tab("Sheet", id="sheet"):
                self.sheet = gr.HTML(markup.NO_SHEET, elem_id="sheet")
            with gr.Tab("Edit", id="edit"):
                editor.score.render()
            with gr.Tab("Chords", id="chords"):
                self.section = gr.Dropdown([WHOLE_SCORE], value=WHOLE_SCORE[1], label="Part of the score")
                self.chords = gr.Textbox(label="New chords", info=CHORDS_HINT, placeholder="C G Am F")
                with gr.Row(elem_classes="small-buttons"):
                    self.set_chords = make_button("Use these chords")
                    self.harmonize = make_button("Find chords for bars without any")
            with gr.Tab("Hum", id="hum"):
                gr.HTML(HUM_HINT)
                self.hum = gr.Audio(
                    sources=["microphone", "upload"], type="filepath", show_label=False, buttons=[], elem_id="hum"
                )
                self.hum_bpm = gr.Textbox(label="The hum's tempo", placeholder="Empty, to have it guessed")
                self.use_hum = gr.Button("Use it as the melody")
            with gr.Tab("File", id="file"):
                self.file = gr.File(label="MIDI, MusicXML, ABC or a hum. It replaces the score.", elem_id="upload")
        with gr.Row(elem_classes="small-buttons"):
            self.plan = make_button("Plan a new score")
            self.hear = make_button("Hear the score", visible=False)
            self.clear = make_button("Clear the score", visible=False)
        self.preview = make_player("preview")
        self.draft = {"chords": self.chords, "hum_bpm": self.hum_bpm}

    def connect(self, bar: StatusBar) -> None:
        editor = self.editor
        outputs = [*editor.components, self.tabs]
        bar.answer(self.set_chords.click, self.on_set_chords, [*editor.components, self.section, self.chords], outputs)
        bar.answer(self.harmonize.click, self.on_harmonize, [*editor.components, self.section], outputs)
        bar.answer(self.use_hum.click, self.on_hum, [*editor.components, self.hum, self.hum_bpm], outputs)
        uploaded = bar.answer(self.file.upload, self.on_file, [*editor.components, self.file], outputs)
        uploaded.then(None, None, self.file, js="() => null")  # Ready for the next file, also after a bad one.
        bar.answer(self.clear.click, self.on_clear, editor.components, outputs)
        bar.answer(self.hear.click, self.on_hear, editor.components, [self.preview])
        music = [editor.score, editor.length, editor.bpm, editor.key]
        follow([*music, editor.lyrics, editor.style], self.on_form_change, [self.sheet, self.hear, self.clear])
        follow(music, self.on_music_change, [self.section, self.preview])

    def show_sheet(self) -> Updates:
        return {self.tabs: gr.Tabs(selected="sheet")}

    def on_form_change(self, values: Values) -> Updates:
        """The sheet always shows what Render would sing, or why it could not."""
        form = self.editor.read_form(values)
        has_score = bool(form.score.strip())
        try:
            with collect_warnings() as notes:
                sheet = markup.draw_sheet(form.fit_score()) if has_score else markup.NO_SHEET
            sheet += markup.format_notes(notes)
        except Exception as error:
            sheet = f'<div class="sheet empty">{markup.format_error(error)}</div>'
        return {self.sheet: sheet, self.hear: gr.update(visible=has_score), self.clear: gr.update(visible=has_score)}

    def on_music_change(self, values: Values) -> Updates:
        """Lists the sections, and takes away the sound of the score as it was."""
        choices = [WHOLE_SCORE]
        with collect_warnings(), suppress(RequestError):  # Both are shown with the sheet.
            choices += list_sections(read_score(self.editor.read_form(values).score))
        return {
            self.section: gr.update(choices=choices, value=WHOLE_SCORE[1]),
            self.preview: gr.update(value=None, visible=False),
        }

    def _set_fields(self, values: Values, **fields: str) -> Updates:
        return self.editor.replace(values, self.editor.read_form(values)._replace(**fields)) | self.show_sheet()

    def _read_score_and_section(self, values: Values) -> tuple[Score, int | None]:
        """The score in the key of the sheet, since that is the key in which chords are typed."""
        form, section = self.editor.read_form(values), values[self.section]
        score = read_score(form.score)
        return score.with_key(form.key) if form.key else score, int(section) if section else None

    def on_set_chords(self, values: Values) -> Answer:
        score, section = self._read_score_and_section(values)
        changed = score.with_chords(values[self.chords] or "", section)
        return "The score has the new chords.", self._set_fields(values, score=changed.to_abc())

    def on_harmonize(self, values: Values) -> Answer:
        score, section = self._read_score_and_section(values)
        if (changed := score.harmonize(section)) == score:
            return "Every bar of that part has a chord already.", {}
        return "The score has chords that fit its melody.", self._set_fields(values, score=changed.to_abc())

    def _import(self, values: Values, upload: dict[str, str], bpm: str = "") -> Answer:
        score, lyrics = import_score(Path(upload["path"]), bpm, self.editor.read_form(values).lyrics)
        updates = self._set_fields(values, score=score, lyrics=lyrics, length="", bpm="", key="")
        return "That is now the score, with its own length, tempo and key.", updates

    def on_hum(self, values: Values) -> Answer:
        if not values[self.hum]:
            raise RequestError("record or upload a hum first")
        return self._import(values, values[self.hum], values[self.hum_bpm] or "")

    def on_file(self, values: Values) -> Answer:
        return self._import(values, values[self.file])

    def on_clear(self, values: Values) -> Answer:
        return "Render will write a new score. Undo brings this one back.", self._set_fields(values, score="")

    def on_hear(self, values: Values) -> Answer:
        with collect_warnings():  # They are under the sheet.
            sound = self.editor.read_form(values).fit_score().save(self.downloads.folder / "score.flac", overwrite=True)
        return "", {self.preview: gr.update(value=str(sound), visible=True, autoplay=True)}
