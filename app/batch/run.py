"""Takes the rows of a batch file to the workers, and their songs to the output."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from ...common.errors import RequestError, collect_warnings, logger
from ...song.arguments import make_request, with_defaults
from ...song.release import TAGS, Release
from ...song.request import Request, check_id, request_fields, require_texts, with_official_seed
from ...workflows.recordings import RecordingReader
from ..errors import report_error
from .cluster import RayPool
from .identity import RowIdentity, read_as_before_verbatim
from .output import Output
from .rows import Row
from .sheets import convert_value, with_json_types
from .worker import BatchSettings, LocalPool, SongRow

Fields = dict[str, Any]  # A row's own values, as arguments for `Request`.


class ReadRow(NamedTuple):
    number: int
    line: int
    typed: Fields
    fields: Fields  # The same, with a recording read into its score.
    release: Release
    request: Request  # Without the model's defaults.
    is_read_as_before: bool  # Whether `request` is the row as version 0.1 read it, for a song that it stored.


def _find_id(values: object) -> str | None:
    """A row's id, even if the row is otherwise bad: mending the row must not make it clash with a later one."""
    if isinstance(values, dict):
        with suppress(RequestError):
            return check_id(
                convert_value("id", next((values[key] for key in values if key.strip().lower() == "id"), None))
            )
    return None


class BatchRun:
    def __init__(self, settings: BatchSettings, output: Output, bar: tqdm, reader: RecordingReader) -> None:
        self.settings, self.output, self.bar, self.reader = settings, output, bar, reader
        self.started: dict[int, RowIdentity] = {}  # By the row's number.

    def _log(self, level: int, line: int, name: str | None, messages: Iterable[str]) -> None:
        row = f"line {line} ({name})" if name else f"line {line}"
        for message in messages:
            with self.bar.external_write_mode():
                logger.log(level, f"{row}: {message}")

    def _record(self, number: int, line: int, name: str | None, status: str, error: str | None = None) -> None:
        self.output.record(number, line, name, status, error)
        if error is not None:
            self._log(logging.ERROR, line, name, [error])
            self.bar.set_postfix(failed=self.output.counts["failed"], refresh=False)
        self.bar.update()

    def _read_fields(self, values: object) -> tuple[Fields, Release]:
        folder, tags = self.settings.requests.parent, {}
        if isinstance(values, dict):
            tags = {name: value for key, value in values.items() if (name := key.strip().lower()) in TAGS}
            values = {key: value for key, value in values.items() if key.strip().lower() not in TAGS}
        if isinstance(tags.get("cover_art"), str):
            tags["cover_art"] = folder / Path(tags["cover_art"]).expanduser()
        fields = request_fields(values, "the row", folder)
        require_texts(fields, "the row")
        if fields.get("id") is None:
            raise RequestError("the row has no id, which names its folder")
        fields |= {"num_inference_steps": self.settings.steps} | ({"verbatim": True} if self.settings.verbatim else {})
        fields = {name: value for name, value in fields.items() if value is not None}
        return with_official_seed(fields), Release(fields.get("title"), **tags)

    def _make_request(self, line: int, fields: Fields) -> Request:
        with collect_warnings() as warnings:
            request = make_request(fields)
        self._log(logging.WARNING, line, request.id, warnings)
        return request

    def _read_rows(self, rows: Iterator[Row]) -> Iterator[ReadRow]:
        for number, row in enumerate(rows):
            name = None
            try:
                values = row.parse()
                if name := _find_id(values):
                    self.output.claim(name, row.line)
                with collect_warnings() as warnings:
                    typed, release = self._read_fields(with_json_types(values))
                    fields = self.reader.read_fields(typed)
                self._log(logging.WARNING, row.line, name, warnings)
                as_before = name is not None and self.output.predates_verbatim(name)
                request = self._make_request(row.line, read_as_before_verbatim(fields) if as_before else fields)
            except Exception as error:
                self._record(number, row.line, name, "failed", report_error(error))
            else:
                yield ReadRow(number, row.line, typed, fields, release, request, as_before)

    def _find_work(self, row: ReadRow, pool: LocalPool | RayPool) -> RowIdentity | None:
        """The row with the model's defaults; None if the output has its song."""

        def identify(request: Request, fields: Fields) -> RowIdentity:
            request = with_defaults(request, fields, pool.defaults)
            return RowIdentity.from_row(request, row.typed, pool.defaults, row.release)

        identity = identify(row.request, read_as_before_verbatim(row.fields) if row.is_read_as_before else row.fields)
        if self.output.has(identity, pool.weights):
            return None
        return identify(self._make_request(row.line, row.fields), row.fields) if row.is_read_as_before else identity

    def _skip_finished(self, rows: Iterable[ReadRow], pool: LocalPool | RayPool) -> Iterator[SongRow]:
        for row in rows:
            try:
                identity = self._find_work(row, pool)
            except (OSError, RequestError) as error:
                self._record(row.number, row.line, row.request.id, "failed", report_error(error))
                continue
            if identity is None:
                self._record(row.number, row.line, row.request.id, "kept")
            else:
                self.started[row.number] = identity
                yield SongRow(row.number, row.line, identity.request)

    def finish(self, rows: Iterator[Row], total: int | None) -> None:
        song_rows = self._read_rows(rows)
        if (first := next(song_rows, None)) is None:
            return  # No row is worth loading the weights for.
        pool = LocalPool(self.settings) if self.settings.ray is None else RayPool(self.settings, total)
        with closing(pool):
            for row, (_, song, error, warnings) in pool.make(self._skip_finished(chain([first], song_rows), pool)):
                self._log(logging.WARNING, row.line, row.request.id, warnings)
                identity = self.started.pop(row.number)
                try:
                    if song is not None:
                        self.output.save(song, identity, pool.weights[0])
                except (FileExistsError, RequestError) as refusal:  # A full disk, though, would fail every song.
                    error = report_error(refusal)
                self._record(row.number, row.line, row.request.id, "failed" if error else "made", error)
