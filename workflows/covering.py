"""Prepares a cover: saves a recording's score and words as a draft for the user to correct, and fits them."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..common.audio_input import AudioSource, read_audio
from ..common.audio_spool import Recording
from ..common.checks import check_path
from ..common.errors import RequestError, warn
from ..common.files import check_writable, folder_name, json_bytes, read_json, read_text, write_bytes
from ..common.local_paths import shorten_path
from ..loaders.sources import SYNTHETIC
from ..lyrics.stanzas import TAG
from ..lyrics.tidying import clean_lyrics, tidy_lyrics
from ..lyrics.words import lyric_lines
from ..score.score import Score
from ..song.arguments import lyrics_text
from ..song.steering import SCORE_FIELDS
from .cover_lyrics import place_words, spread_lyrics
from .recordings import RecordingReader, check_before_listening, free_card, read_bpm

if TYPE_CHECKING:
    from .recognition import RecognizerSource

DRAFTS = Path("runs")
SCORE_FILE, HEARD_FILE, RECORD_FILE = "score.abc", "lyrics.txt", "draft.json"


@dataclass(frozen=True)
class Draft:
    """A folder with a recording's score and words. What is in it is never replaced, so corrections are safe.

    Its record says which recording and which settings each file was made from.
    """

    folder: Path

    @classmethod
    def open(cls, folder: str | os.PathLike[str] | None, recording: Recording) -> "Draft":
        stem = Path(recording.source).stem if isinstance(recording.source, str | os.PathLike) else "recording"
        default = DRAFTS / folder_name(f"{stem[:40]}-{recording.digest[:8]}.draft")
        draft = cls(default if folder is None else check_path(folder).expanduser())
        check_writable(draft.folder)
        if draft.read_record().get("recording", recording.digest) != recording.digest:
            raise RequestError(f"{draft.folder} is the draft of another recording; choose another folder")
        return draft

    def read_record(self) -> dict[str, Any]:
        return read_json(path) if (path := self.folder / RECORD_FILE).exists() else {}

    def has(self, name: str, **settings: object) -> bool:
        """Whether the file is there. Raises if it was made with other settings than those that are given now."""
        if not (self.folder / name).exists():
            return False
        record = self.read_record()
        for setting, value in settings.items():
            earlier = record.get(setting)
            # What made-up weights heard must not pass for the default model's work.
            if _name_setting(value) != earlier and (value is not None or earlier == SYNTHETIC):
                made = f"with {setting}={earlier!r}" if earlier else f"without this {setting}"
                raise RequestError(f"{self.folder / name} was made {made}; delete it to make it again")
        return True

    def save(self, name: str, text: str, **facts: object) -> None:
        record = self.read_record() | {key: _name_setting(value) for key, value in facts.items()}
        self.folder.mkdir(parents=True, exist_ok=True)
        write_bytes(self.folder / RECORD_FILE, json_bytes(record), overwrite=True)
        write_bytes(self.folder / name, text.encode(), overwrite=False)


def _name_setting(value: object) -> object:
    """A path or a loaded model as JSON can hold it, without the folders that name the user."""
    if value is None or isinstance(value, list):
        return value
    name = value if isinstance(value, str | os.PathLike) else getattr(value, "name_or_path", type(value).__name__)
    return shorten_path(os.fspath(name))


def hear_lyrics(
    recording: Recording,
    score: Score,
    bar_times: list[float],
    reader: RecordingReader,
    recognizer: "RecognizerSource",
    language: str | None,
) -> str:
    """The words under the score's sections. A recognizer that has to be loaded is dropped again."""
    from .recognition import RATE, Recognizer

    samples = read_audio((recording.read(0, recording.seconds), recording.rate), RATE, 1)[0]
    listener = Recognizer(recognizer, language, reader.pick_device(), reader.offline)
    try:
        words = listener.words(samples, listener.detect_language([samples]))
    finally:
        del listener
        free_card()
    return place_words(score, bar_times, words)


def check_cover(fields: Mapping[str, Any], recognizer: "RecognizerSource", language: str | None) -> None:
    """Raise for a mistake in a cover's request, before its recording is read. `lyrics` are text, if they are given."""
    for name in fields.keys() & {*SCORE_FIELDS, "meter"}:
        raise RequestError(f"{name} cannot be used: a cover has the recording's score, which its draft lets you change")
    if ("lyrics" in fields or fields.get("instrumental")) and (recognizer, language) != (None, None):
        raise RequestError("recognizer and language are for hearing the words, and this cover needs none heard")
    if language is not None:
        from .recognition import language_code

        language_code(language)
    check_before_listening({"style": None, "lyrics": "la", **fields})


def tag_lyrics(score: Score, typed: str) -> str:
    """The user's words, under the score's tags if they have none."""
    lyrics = clean_lyrics(typed)[0]
    if TAG.search(lyrics) or not lyric_lines(lyrics):
        return typed
    # A hum has no sections, so there the stanzas decide them.
    return spread_lyrics(score, lyrics) if score.sections[-1].label else tidy_lyrics(lyrics)


def save_given_lyrics(draft: Draft, score: Score, typed: str) -> str:
    """Save the user's words, with the score's tags if they have none, and return the file's name.

    It is named after them, so that other words never meet the corrections of these.
    """
    name = f"lyrics-{hashlib.sha256(typed.encode()).hexdigest()[:8]}.txt"
    if not draft.has(name):
        draft.save(name, tag_lyrics(score, typed))
    return name


def prepare_cover(
    source: AudioSource,
    fields: Mapping[str, Any],
    reader: RecordingReader,
    recognizer: "RecognizerSource" = None,
    language: str | None = None,
    draft_folder: str | os.PathLike[str] | None = None,
) -> tuple[dict[str, Any], Path]:
    """The fields of a cover's request, which are `fields` with a score and lyrics, and the folder of its draft.

    A file that the draft already has is read instead of being made again. No model is left loaded.
    """
    fields = {name: value for name, value in fields.items() if value is not None}
    fields |= {"lyrics": lyrics_text(fields["lyrics"])} if "lyrics" in fields else {}
    check_cover(fields, recognizer, language)
    is_heard, lyrics_file = "lyrics" not in fields and not fields.get("instrumental"), None

    with reader.open(source) as recording:
        draft = Draft.open(draft_folder, recording)
        if not draft.has(SCORE_FILE, recording_kind=reader.recording_kind, transcriber=reader.transcriber):
            score, bar_times = reader.hear(recording, read_bpm(fields))
            facts = {"recording_kind": "mix" if bar_times else "hum", "transcriber": reader.transcriber}
            draft.save(SCORE_FILE, score.to_abc(), recording=recording.digest, bar_times=[*bar_times], **facts)
        score = Score.load(draft.folder / SCORE_FILE)
        if is_heard and any(section.vocal_notes for section in score.sections):
            lyrics_file = HEARD_FILE
            if not draft.has(HEARD_FILE, recognizer=recognizer, language=language):
                times = draft.read_record().get("bar_times", [])
                heard = hear_lyrics(recording, score, times, reader, recognizer, language)
                draft.save(HEARD_FILE, heard, recognizer=recognizer, language=language)
        elif "lyrics" in fields and not fields.get("verbatim"):
            lyrics_file = save_given_lyrics(draft, score, fields["lyrics"])

    files = f"{SCORE_FILE} and {lyrics_file}" if lyrics_file else SCORE_FILE
    warn(f"The cover is sung from {files} in {draft.folder}. Correct what is wrong there, and run this again.")
    fields |= {"lyrics": read_text(draft.folder / lyrics_file)} if lyrics_file else {}
    has_words = bool(lyric_lines(fields.get("lyrics", "")))
    if is_heard and not has_words:
        warn("No sung words are heard, so the cover is an instrumental. To have words, give lyrics.")
        fields.pop("lyrics", None)
    # The authors advise leaving the harmony to the model when the style is new.
    score = score if fields.get("cot") == "full" else score.without_chords()
    if has_words and not (fields.get("verbatim") or fields.get("instrumental")):
        score = score.fit(clean_lyrics(fields["lyrics"])[0])
    return fields | {"abc": score}, draft.folder
