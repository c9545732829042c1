"""What can be done with take A: download it, and make a new take out of it."""

from pathlib import Path

import gradio as gr

from ..downloads import STREAMING_LOUDNESS, Take
from .events import Updates, make_button
from .score_panel import list_sections

BY_TIME = ("The times below", "")
CHANGE_HINT = (
    "Open the take in the editor, and change words, notes or chords there. "
    "Only the sections that differ are then sung again, and the rest stays as it is."
)


def make_file_list(name: str, visible: bool = True) -> gr.File:
    return gr.File(
        file_count="multiple",
        show_label=False,
        interactive=False,
        visible=visible,
        elem_id=name,
        elem_classes="downloads",
    )


class TakeTools:
    def __init__(self) -> None:
        with gr.Tabs(elem_id="take-tabs"):
            with gr.Tab("Download"):
                self.files = make_file_list("files")
                with gr.Row():
                    self.artist = gr.Textbox(label="Artist", placeholder="For the tags", max_lines=1, min_width=120)
                    self.album = gr.Textbox(label="Album", placeholder="For the tags", max_lines=1, min_width=120)
                with gr.Row(elem_classes="small-buttons"):
                    self.mp3 = make_button(f"Make an MP3 for streaming ({STREAMING_LOUDNESS} LUFS)")
                    self.time_lyrics = make_button("Make timed lyrics")
                self.made = make_file_list("made", visible=False)
            with gr.Tab("Change"):
                gr.HTML(CHANGE_HINT)
                with gr.Row():
                    self.reopen = gr.Button("Open in the editor")
                    self.change = gr.Button("Sing the changes")
            with gr.Tab("Retake"):
                self.section = gr.Dropdown([BY_TIME], value=BY_TIME[1], label="Part to sing again")
                with gr.Row():
                    self.start = gr.Textbox(label="From (m:ss)", placeholder="The start", max_lines=1, min_width=120)
                    self.end = gr.Textbox(label="To (m:ss)", placeholder="The end", max_lines=1, min_width=120)
                self.retake = gr.Button("Retake")
            with gr.Tab("Extend"):
                self.more_lyrics = gr.Textbox(
                    label="Words for the new part", placeholder="[Chorus] ...", lines=3, max_lines=8
                )
                with gr.Row():
                    self.seconds = gr.Textbox("20 s", label="Time to add", min_width=120)
                    self.keep = gr.Textbox(label="Go on from (m:ss)", placeholder="The end", max_lines=1, min_width=120)
                self.extend = gr.Button("Extend")
        self.outputs = [self.files, self.made, self.section]
        names = ("artist", "album", "start", "end", "more_lyrics", "seconds", "keep")
        self.draft = {name: getattr(self, name) for name in names}

    def show(self, take: Take | None) -> Updates:
        return {
            self.files: [str(path) for path in take.files] if take and take.files else None,
            self.made: gr.update(value=None, visible=False),
            self.section: gr.update(choices=[BY_TIME, *list_sections(take.score if take else None)], value=BY_TIME[1]),
        }

    def offer(self, files: list[Path]) -> Updates:
        return {self.made: gr.update(value=[str(path) for path in files], visible=True)}
