"""Takes the rows of a batch file to the workers, and their songs to the output."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import chain
from typing import Any

from tqdm import tqdm

from ...common.errors import RequestError, collect_warnings, logger
from ...song.arguments import make_request, with_defaults
from ...song.request import check_id, request_fields, require_texts, with_official_seed
from ...workflows.recordings import RecordingReader
from ..errors import report_error
from .cluster import RayPool
from .output import Output
from .rows import Row
from .sheets import convert_value, with_json_types
from .worker import BatchSettings, LocalPool, SongRow

Fields = dict[str, Any]  # A row's own values, as arguments for `Request`.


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

    def _read_fields(self, values: object) -> Fields:
        fields = request_fields(values, "the row", self.settings.requests.parent)
        require_texts(fields, "the row")
        if fields.get("id") is None:
            raise RequestError("the row has no id, which names its folder")
        return self.reader.read_fields(with_official_seed(fields) | {"num_inference_steps": self.settings.steps})

    def _make_song_rows(self, rows: Iterator[Row]) -> Iterator[tuple[SongRow, Fields]]:
        for number, row in enumerate(rows):
            name = None
            try:
                values = row.parse()
                if name := _find_id(values):
                    self.output.claim(name, row.line)
                with collect_warnings() as warnings:
                    request = make_request(fields := self._read_fields(with_json_types(values)))
            except Exception as error:
                self._record(number, row.line, name, "failed", report_error(error))
            else:
                self._log(logging.WARNING, row.line, name, warnings)
                yield SongRow(number, row.line, request), fields

    def _skip_finished(self, rows: Iterable[tuple[SongRow, Fields]], pool: LocalPool | RayPool) -> Iterator[SongRow]:
        """The rows, with the model's defaults, whose songs the output does not have yet."""
        for row, fields in rows:
            try:
                request = with_defaults(row.request, fields, pool.defaults)
                is_done = self.output.has(request, pool.weights)
            except (OSError, RequestError) as error:
                self._record(row.number, row.line, row.request.id, "failed", report_error(error))
                continue
            if is_done:
                self._record(row.number, row.line, request.id, "kept")
            else:
                yield replace(row, request=request)

    def finish(self, rows: Iterator[Row], total: int | None) -> None:
        song_rows = self._make_song_rows(rows)
        if (first := next(song_rows, None)) is None:
            return  # No row is worth loading the weights for.
        pool = LocalPool(self.settings) if self.settings.ray is None else RayPool(self.settings, total)
        with closing(pool):
            for row, (_, song, error, warnings) in pool.make(self._skip_finished(chain([first], song_rows), pool)):
                self._log(logging.WARNING, row.line, row.request.id, warnings)
                try:
                    if song is not None:
                        self.output.save(song, pool.weights[0])
                except (FileExistsError, RequestError) as refusal:  # A full disk, though, would fail every song.
                    error = report_error(refusal)
                self._record(row.number, row.line, row.request.id, "failed" if error else "made", error)
