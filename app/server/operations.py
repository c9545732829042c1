"""What a job can be asked to do, and the task that does it: at first, and again after a restart."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...common.checks import check_keys
from ...common.errors import RequestError
from ...pipeline_yue2 import Yue2Pipeline
from ...protocol_yue2 import SCORE
from ...song import spans
from ...song.arguments import make_request, random_seed
from ...song.request import Request, require_texts
from ...song.song import STAGES, Song
from ...song.takes import prepare_for_words, read_any_request
from ...workflows.editing import ExtendTask, RetakeTask
from ...workflows.records import is_same_model, weights_record
from ...workflows.song_task import SongTask
from ..model_defaults import read_model_defaults
from .bodies import EDIT_SCHEMAS, parse_body, read_song_fields
from .covers import CoverTask, Listening
from .store import RECORDING, SOURCE, JobRecord


@dataclass(frozen=True)
class NewJob:
    """A request that has passed its checks."""

    song: Song  # What the job's folder holds at first.
    record: dict[str, Any] = field(default_factory=dict)  # Fields of its `JobRecord`.
    inputs: Mapping[str, Song | bytes] = field(default_factory=dict)  # Kept, by name, until the job ends.


def pop_stop_after(values: dict[str, Any]) -> str | None:
    if (stage := values.pop("stop_after", None)) not in (None, SCORE.name):
        raise RequestError(f"stop_after must be 'abc', which stops after the score, not {stage!r:.60}")
    return stage


class Operations:
    """Each `read_` method checks a request's body, and raises a `RequestError` for a mistake in it."""

    def __init__(self, pipe: Yue2Pipeline, listening: Listening) -> None:
        self.pipe, self.listening, self.defaults = pipe, listening, read_model_defaults(pipe.model)

    def has_other_weights(self, song: Song) -> bool:
        if not song.has("abc") or song.has("vae"):
            return False
        return not is_same_model(song.weights.get("model", {}), weights_record(self.pipe.model)["model"])

    def read_song(self, body: bytes) -> NewJob:
        stop_after = pop_stop_after(values := parse_body(body))
        require_texts(fields := read_song_fields(values, "the request"), "the request")
        request = make_request(fields, defaults=self.defaults)
        if stop_after and request.cot == "off":
            raise RequestError("stop_after stops after the score, and cot='off' writes none")
        return NewJob(Song(request), {"stop_after": stop_after})

    def read_sing(self, body: bytes, source: Song, folder: Path) -> NewJob:
        """The source's request and score, with the body's fields in place of its own."""
        record, values = {"operation": "sing", "source": folder.name}, parse_body(body)
        if source.abc is None:
            raise RequestError("this job was made with cot='off', so it has no score to sing")
        if not values and not source.has("semantic") and not self.has_other_weights(source):
            return NewJob(source, record)
        given = {name: value for name, value in read_song_fields(values, "the request").items() if value is not None}
        # The score has what these asked for. A new score also decides its own chords and length.
        outdated = ["abc_prefix", "bpm", "key", "meter", *(["cot", "audio_duration"] if "abc" in given else [])]
        fields = {name: value for name, value in read_any_request(folder).items() if name not in outdated}
        fields |= {"abc": source.abc} | ({} if "abc" in given else {"cot": source.request.cot})
        if "lyrics" in given and not given.get("instrumental"):
            fields = prepare_for_words(fields, "abc" in given)
        return NewJob(Song(make_request(fields | given, defaults=self.defaults)), record)

    def read_edit(self, operation: str, body: bytes, source: Song, folder: Path) -> NewJob:
        check_keys("the request", arguments := parse_body(body), EDIT_SCHEMAS[operation]["properties"])
        # The library would open a single line as a file's name, and no score is that short.
        if "abc" in arguments and not (isinstance(abc := arguments["abc"], str) and "\n" in abc.strip()):
            raise RequestError("abc must be the text of a whole score")
        arguments.setdefault("seed", random_seed())
        request = self._make_edit(operation, source, arguments).song.request
        record = {"operation": operation, "source": folder.name, "arguments": arguments}
        return NewJob(Song(request), record, {SOURCE: source})

    def read_cover(self, body: bytes, recording: bytes) -> NewJob:
        stop_after = pop_stop_after(values := parse_body(body))
        kind, language = values.pop("recording_kind", None), values.pop("language", None)
        fields = {name: value for name, value in read_song_fields(values, "the request").items() if value is not None}
        fields.setdefault("seed", random_seed())
        heard = self.listening.begin(self.pipe, recording, fields, kind, language)
        record: dict[str, Any] = {"operation": "cover", "stop_after": stop_after, "recording_kind": heard.kind}
        if heard.score is not None:
            return NewJob(Song(make_request(fields | {"abc": heard.score}, defaults=self.defaults)), record)
        record["arguments"] = {"fields": fields, "language": language}
        waiting = Request(fields["style"], "", seed=fields["seed"])
        return NewJob(Song(waiting), record, {RECORDING: recording})

    def _make_edit(self, operation: str, source: Song, arguments: Mapping[str, Any]) -> SongTask:
        given: dict[str, Any] = dict.fromkeys(EDIT_SCHEMAS[operation]["properties"]) | dict(arguments)
        given["steps"] = given.pop("num_inference_steps")
        if operation == "extend":
            return ExtendTask(self.pipe, source, spans.extension(source, **given))
        given["instrumental"] = arguments.get("instrumental", False)
        return RetakeTask(self.pipe, source, spans.retake(source, **given))

    def make_task(self, job: JobRecord, song: Song, folder: Path) -> SongTask:
        """The task that takes `song`, which is in `folder`, to the job's end. An edit always starts from its source."""
        last = job.stop_after or STAGES[-1]
        if job.arguments is None or song.has(SCORE.name):
            return SongTask(self.pipe, song, last)
        if job.operation == "cover":
            return CoverTask(self.pipe, song, last, self.listening, job, folder, self.defaults)
        return self._make_edit(job.operation, Song.load(folder / SOURCE), job.arguments)
