"""What can be done with take A: download it, and make a new take out of it."""

import gradio as gr

from ..downloads import STREAMING_LOUDNESS, Take
from ..edits import name_sections
from .events import Updates, Values, list_changes, make_button
from .score_panel import offer_sections

BY_TIME = ("The times below", "")
CHANGE_HINT = (
    "Open the take in the editor, change words, notes or chords there, and press Sing the changes. "
    "Only the sections that differ are sung again. In a new style, all of it is."
)
LENGTH_HINT = "A take that was made to a length keeps it anyway."


class TakeTools:
    def __init__(self) -> None:
        with gr.Tabs(elem_id="take-tabs"):
            with gr.Tab("Download"):
                self.files = gr.File(
                    file_count="multiple",
                    show_label=False,
                    interactive=False,
                    elem_id="files",
                    elem_classes="downloads",
                )
                with gr.Row():
                    self.artist = gr.Textbox(label="Artist", placeholder="For the tags", max_lines=1, min_width=120)
                    self.album = gr.Textbox(label="Album", placeholder="For the tags", max_lines=1, min_width=120)
                with gr.Row(elem_classes="small-buttons"):
                    self.mp3 = make_button(f"Make an MP3 for streaming ({STREAMING_LOUDNESS} LUFS)")
                    self.time_lyrics = make_button("Make timed lyrics")
            with gr.Tab("Change"):
                gr.HTML(CHANGE_HINT)
                with gr.Row():
                    self.reopen = gr.Button("Open in the editor")
                    self.use_score = gr.Button("Use only its score")
            with gr.Tab("Retake"):
                self.section = gr.Radio([BY_TIME], value=BY_TIME[1], label="Part to sing again", elem_id="take-part")
                with gr.Row():
                    self.start = gr.Textbox(label="From (m:ss)", placeholder="The start", max_lines=1, min_width=120)
                    self.end = gr.Textbox(label="To (m:ss)", placeholder="The end", max_lines=1, min_width=120)
                self.new_style = gr.Textbox(label="New style", placeholder="The take's own", max_lines=3)
                with gr.Row():
                    self.instrumental = gr.Checkbox(label="Instrumental", info="For a section or the whole take.")
                    self.keep_length = gr.Checkbox(label="Keep the length", info=LENGTH_HINT)
                self.retake = gr.Button("Retake")
            with gr.Tab("Extend"):
                self.more_lyrics = gr.Textbox(
                    label="Words for the new part", placeholder="[Chorus] ...", lines=3, max_lines=8
                )
                with gr.Row():
                    self.seconds = gr.Textbox("20 s", label="Time to add", min_width=120)
                    self.keep = gr.Textbox(label="Go on from (m:ss)", placeholder="The end", max_lines=1, min_width=120)
                self.extend = gr.Button("Extend")
        # In the order in which the functions of `edits` take them.
        self.retake_fields = [self.section, self.start, self.end, self.new_style, self.instrumental, self.keep_length]
        self.extend_fields = [self.seconds, self.more_lyrics, self.keep]
        names = ("artist", "album", "start", "end", "new_style", "more_lyrics", "seconds", "keep")
        self.draft = {name: getattr(self, name) for name in names}

    def connect(self) -> None:
        """A part is either a section or two times, and the one that was given last counts."""
        times = [self.start, self.end]
        typed = "(...times) => times.join('').trim() ? '' : undefined"
        gr.on(list_changes(times), None, times, self.section, js=typed)
        self.section.input(None, [self.section, *times], times, js="(part, ...times) => part ? ['', ''] : times")

    def show(self, take: Take | None, values: Values) -> Updates:
        sections = {} if take is None else name_sections(take.song)
        reached = {name: section for name, section in sections.items() if section.end > section.start}
        return {self.section: offer_sections(BY_TIME, reached, values[self.section])}
