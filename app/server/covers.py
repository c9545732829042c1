"""Jobs that begin with a recording. It always arrives as bytes, so that no client names a file or a URL."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ...common.errors import RequestError, collect_warnings, warn
from ...engine.sequence import TokenSequence
from ...pipeline_yue2 import Yue2Pipeline
from ...score.score import Score
from ...song.arguments import make_request
from ...song.song import Song
from ...workflows.covering import check_cover, prepare_cover
from ...workflows.recognition import RecognizerSource
from ...workflows.recordings import TranscriberSource, read_bpm
from ...workflows.song_task import SongTask
from .store import DRAFT, RECORDING, JobRecord


class Heard(NamedTuple):
    kind: str  # "hum" or "mix"
    score: Score | None  # If no model is needed for it, or for the words.


def hears_words(fields: Mapping[str, Any]) -> bool:
    return "lyrics" not in fields and not fields.get("instrumental")


@dataclass(frozen=True)
class Listening:
    """The models that a cover loads, which the server's owner chooses. None stands for the default one."""

    transcriber: TranscriberSource = None
    recognizer: RecognizerSource = None

    def begin(self, pipe: Yue2Pipeline, recording: bytes, fields: Mapping[str, Any], kind: Any, language: Any) -> Heard:
        """All that needs no model. So a bad request, or a recording that cannot be used, is refused at once."""
        if not isinstance(language, str | None):
            raise RequestError(f"language must be a name or a code such as 'en', not {language!r:.60}")
        check_cover(fields, None, language)
        reader = pipe._make_reader(kind, None)
        with reader.open(recording) as opened:
            kind = reader.choose_kind(opened)
            if kind == "mix" or hears_words(fields):
                return Heard(kind, None)
            return Heard(kind, pipe._make_reader(kind, None).read(opened, read_bpm(fields)).score)


class CoverTask(SongTask):
    """Hears its score and its words in place of a plan. Until then, its song holds only the style and the seed."""

    def __init__(
        self,
        pipe: Yue2Pipeline,
        song: Song,
        last: str,
        listening: Listening,
        job: JobRecord,
        folder: Path,
        defaults: Mapping[str, Any],
    ) -> None:
        super().__init__(pipe, song, last)
        assert job.arguments is not None
        self.reader = pipe._make_reader(
            job.recording_kind, listening.transcriber if job.recording_kind == "mix" else None
        )
        self.fields, self.language = job.arguments["fields"], job.arguments["language"]
        self.recognizer = listening.recognizer if hears_words(self.fields) else None
        self.folder, self.defaults = folder, defaults
        self.runs_alone = True  # The other models need the memory that other songs would hold.

    def plan(self) -> TokenSequence | Song:
        recording, draft = (self.folder / RECORDING).read_bytes(), self.folder / DRAFT
        with collect_warnings() as warnings:
            fields, _ = prepare_cover(recording, self.fields, self.reader, self.recognizer, self.language, draft)
        for message in warnings:
            if str(draft) not in message:  # A client corrects a draft through the routes, and never sees its files.
                warn(message)
        self.song, self.runs_alone = Song(make_request(fields, defaults=self.defaults)), False
        self.check()
        return super().plan()
