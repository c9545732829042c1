"""The list of takes, and two players to compare them."""

from itertools import islice

import gradio as gr

from ....common.errors import collect_warnings
from ..actions import Studio
from ..downloads import Take
from . import markup
from .events import Signal, Updates, Values, follow, make_button, make_player
from .status_bar import Answer, StatusBar
from .take_tools import TakeTools

MOST_LISTED = 200
NO_TAKE = ("None", "")


class Player:
    def __init__(self, letter: str, studio: Studio) -> None:
        self.letter, self.studio = letter, studio
        self.summary = gr.HTML(elem_id=f"summary-{letter}")
        self.audio = make_player(f"audio-{letter}")
        self.outputs = [self.summary, self.audio]

    def open(self, name: str | None) -> tuple[Take | None, Updates]:
        """A take that cannot be opened says why in its own place, and holds nothing else up."""
        take, summary = None, ""
        try:
            if name:
                with collect_warnings() as notes:
                    take = self.studio.downloads.open_take(name, self.studio.library.find(name))
                summary = markup.summarize_take(self.letter, take) + markup.format_notes(notes)
        except Exception as error:
            summary = markup.format_error(error)
        audio = None if take is None or take.audio is None else str(take.audio)
        return take, {self.summary: summary, self.audio: gr.update(value=audio, visible=audio is not None)}


class TakesPanel:
    def __init__(self, studio: Studio) -> None:
        self.library, self.downloads = studio.library, studio.downloads
        # The take in player A, and its title. Every action is for this take, and not for the one that the list marks,
        # which may still be opening. Both are set in one update with the player.
        self.shown, self.saved_title = gr.Textbox(visible="hidden"), gr.Textbox(visible="hidden")
        self.open_a, self.open_b, self.list_files = Signal(), Signal(), Signal()
        with gr.Column(visible=False, elem_id="takes") as self.panel:
            gr.HTML("<h2>Takes</h2>", elem_classes="heading")
            with gr.Row():
                with gr.Column(scale=2):
                    self.search = gr.Textbox(label="Search", placeholder="Title, style or lyrics", max_lines=1)
                    self.a = gr.Radio([], label="Take A", interactive=True, elem_id="take-list")
                    self.list_notes = gr.HTML(elem_id="list-notes")
                    self.title = gr.Textbox(label="Take A's title", placeholder="None", max_lines=1)
                    with gr.Row(elem_classes="small-buttons"):
                        self.rename = make_button("Save the title")
                        self.delete = make_button("Delete", visible=False)
                        self.restore = make_button("Restore", visible=False)
                with gr.Column(scale=3):
                    self.player_a = Player("A", studio)
                    self.b = gr.Dropdown([NO_TAKE], value=NO_TAKE[1], label="Take B, to compare", interactive=True)
                    self.player_b = Player("B", studio)
                    gr.HTML("<h2>Work on take A</h2>", elem_classes="heading")
                    self.tools = TakeTools()
        self.inputs = [self.search, self.a, self.b, self.shown, self.title, self.saved_title]
        signals = [self.open_a.field, self.open_b.field, self.list_files.field]
        self.outputs = [self.panel, self.search, self.a, self.b, self.list_notes, self.restore, *signals]

    def connect(self, bar: StatusBar) -> None:
        tools = self.tools
        tools.connect()
        of_a = [self.shown, self.title, self.saved_title, self.delete, tools.section, self.list_files.field]
        self.open_a.connect(
            self.on_open_a, [*self.inputs, tools.section], [*of_a, *self.player_a.outputs], self.a.input
        )
        self.open_b.connect(self.on_open_b, [self.b], self.player_b.outputs, self.b.input)
        self.list_files.connect(self.on_list_files, [self.shown], [tools.files])
        bar.answer(self.delete.click, self.on_delete, self.inputs, self.outputs)
        bar.answer(self.restore.click, self.on_restore, self.inputs, self.outputs)
        for trigger in (self.rename.click, self.title.submit):
            bar.answer(trigger, self.on_rename, self.inputs, self.outputs)
        tags = [self.shown, tools.artist, tools.album]
        bar.answer(tools.mp3.click, self.on_mp3, tags, [self.list_files.field], progress="Making the MP3")
        follow([self.search], self.on_search, [self.a, self.list_notes])

    def _list_choices(self, words: str) -> tuple[list[tuple[str, str]], list[str]]:
        """A label and a name for each take that has the words, and notes about the list."""
        with collect_warnings() as notes:
            songs = self.library.list_songs(words)
        if len(songs) > MOST_LISTED:
            notes.append(f"These are the newest {MOST_LISTED} of {len(songs):,} takes. Search to find the others.")
        if words.strip() and not songs:
            notes.append("No take has all of these words.")
        return [(markup.label_take(name, song), name) for name, song in islice(songs.items(), MOST_LISTED)], notes

    def show(self, a: str | None = None, b: str | None = None, words: str = "") -> Updates:
        """The lists as the folder now is, with two takes marked for the players. Without `a`, the newest is."""
        choices, notes = self._list_choices(words)
        with collect_warnings():
            songs = self.library.list_songs()
        a = a if a in songs else next((name for _, name in choices), None)
        b = b if b in songs and b != a else NO_TAKE[1]
        others = [(markup.label_take(name, song), name) for name, song in songs.items()]
        deleted = self.library.find_last_deleted()
        return {
            self.panel: gr.update(visible=bool(songs or notes or deleted)),
            self.search: words,
            self.a: gr.update(choices=choices, value=a),
            self.b: gr.update(choices=[NO_TAKE, *others], value=b),
            self.list_notes: markup.format_notes(notes),
            self.restore: gr.update(value=f"Restore {deleted and deleted[1]}", visible=deleted is not None),
            **self.open_a.send(),
            **self.open_b.send(),
        }

    def show_new(self, values: Values, names: list[str], original: str | None) -> Updates:
        """The first new take becomes A, or B while A's title is being typed."""
        if (values[self.title] or "").split() != (values[self.saved_title] or "").split():
            return self.show(values[self.a], names[0])
        return self.show(*[*names, original or values[self.a]][:2])

    def on_search(self, values: Values) -> Updates:
        choices, notes = self._list_choices(values[self.search] or "")
        return {self.a: gr.update(choices=choices), self.list_notes: markup.format_notes(notes)}

    def on_open_a(self, values: Values) -> Updates:
        name = values[self.a] or ""
        take, updates = self.player_a.open(name)
        title = "" if take is None else take.song.request.title or ""
        if (name, title) != (values[self.shown], values[self.saved_title] or ""):
            updates |= {self.shown: name, self.title: title, self.saved_title: title}
        delete = gr.update(value=f"Delete {name}", visible=bool(name))
        return updates | self.tools.show(take, values) | self.list_files.send() | {self.delete: delete}

    def on_open_b(self, values: Values) -> Updates:
        return self.player_b.open(values[self.b])[1]

    def on_list_files(self, values: Values) -> Updates:
        return {self.tools.files: [str(path) for path in self.downloads.list_files(values[self.shown] or "")] or None}

    def on_rename(self, values: Values) -> Answer:
        self.library.set_title(name := values[self.shown], values[self.title] or "")
        return f"The title of {name} is saved.", self.show(values[self.a], values[self.b])

    def on_delete(self, values: Values) -> Answer:
        self.library.delete(name := values[self.shown])
        updates = self.show(values[self.a], values[self.b], values[self.search] or "")
        return f"Deleted {name}. Restore brings it back.", updates

    def on_restore(self, values: Values) -> Answer:
        name = self.library.restore()
        return f"Restored {name}.", self.show(name, values[self.b])

    def on_mp3(self, values: Values) -> Answer:
        name, artist, album = values[self.shown], values[self.tools.artist] or "", values[self.tools.album] or ""
        mp3 = self.downloads.save_mp3(name, self.library.open(name), artist, album)
        return f"{mp3.name} is ready, under the Download tab of {name}.", self.list_files.send()
