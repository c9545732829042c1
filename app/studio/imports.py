"""Puts a score from elsewhere into the editor: that of a file, a recording or a take."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from torch.nn.modules.module import register_module_forward_pre_hook
from tqdm import tqdm

from ...common.errors import RequestError, warn
from ...lyrics.words import lyric_lines
from ...score.score import Score
from ...song.song import Song
from ...song.steering import take_own_words
from ...song.takes import read_take_score
from ...workflows.covering import hear_lyrics, tag_lyrics
from ...workflows.recordings import RecordingReader
from .form import COVER, Form
from .operation import Operation

IMPORTED = "That is now the score, with its own length, tempo and key."


@contextmanager
def _name_upload(upload: Path) -> Iterator[None]:
    """The user knows the file by its name, and not by where the server has put it."""
    try:
        yield
    except RequestError as error:
        raise RequestError(str(error).replace(str(upload), f"the file {upload.name}")) from None


def import_file(form: Form, upload: Path, track: str = "") -> Form:
    """The file's own words fill empty lyrics. `track` is the name or the number of the melody's."""
    track = track.strip()
    with _name_upload(upload):
        score = Score.load(upload, int(track) if track.isdecimal() and len(track) < 9 else track or None)
        score, words = take_own_words(score, form.lyrics)
    return form.with_import(score, words or "")


def import_take(form: Form, song: Song) -> Form:
    """The take's words fill empty lyrics."""
    return form.with_import(read_take_score(song), form.lyrics if form.lyrics.strip() else Form.from_song(song).lyrics)


def import_recording(
    operation: Operation,
    form: Form,
    upload: Path,
    reader: RecordingReader,
    recognizer: str | None,
    bpm: int | None,
    keeps_chords: bool,
) -> None:
    """A hum becomes the score. A mix becomes the draft of a cover, whose words are heard if the lyrics are empty."""

    def show_transcribing(total: int) -> tqdm:
        operation.progress = "Transcribing the mix", None
        return tqdm(total=total, disable=True)

    reader = replace(reader, progress_bar=show_transcribing)
    operation.progress = "Listening to the recording. The first mix also downloads the transcriber", None
    # The two models are loaded inside these calls, and can be stopped only from inside their own steps.
    stopping = register_module_forward_pre_hook(lambda *_: operation.check())
    with stopping, _name_upload(upload), reader.open(upload) as opened:
        recording = replace(opened, name=f"the file {upload.name}")
        score, bar_times = reader.read(recording, bpm)
        if not bar_times:
            operation.offer(form, form.with_import(score, form.lyrics))
            operation.summary = f"It is heard as a hum. {IMPORTED}"
            return
        # The authors advise leaving the harmony to the model when the style is new.
        draft = form.with_import(score if keeps_chords else score.without_chords(), form.lyrics, COVER)
        operation.offer(form, draft)  # The score is not lost if hearing the words fails.
        if form.lyrics.strip():
            lyrics = form.lyrics if form.verbatim else tag_lyrics(score, form.lyrics)
            warn("Your lyrics are kept. To have the recording's words heard, empty the lyrics and use it again.")
        else:
            operation.progress = "Listening for the words. The first time, this downloads the recognizer", None
            heard = hear_lyrics(recording, score, [*bar_times], reader, recognizer, None) if score._music.vocal else ""
            if not (lyrics := heard if lyric_lines(heard) else ""):
                warn("No sung words are heard, so the cover is an instrumental. To have words, type them.")
    operation.offer(form, draft._replace(lyrics=lyrics))
    operation.summary = "It is heard as a mix. Correct its score and its words, give a style, and press Render."
