"""Takes the rows of a batch file to the workers, and their songs to the output."""

import logging
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import chain

from tqdm import tqdm

from ...common.errors import collect_warnings
from ...song.arguments import make_request
from ...song.request import OFFICIAL_SEED, Request, check_id, request_fields, require_texts
from ..errors import describe
from .cluster import RayPool
from .output import Output
from .rows import Row
from .sheets import json_value, with_json_types
from .worker import LocalPool, SongRow

logger = logging.getLogger("yue2_hf")


def _id_of(values: object) -> str | None:
    """A row's id, even if the row is otherwise bad: mending the row must not make it clash with a later one."""
    if isinstance(values, dict):
        with suppress(ValueError):
            return check_id(
                json_value("id", next((values[key] for key in values if key.strip().lower() == "id"), None))
            )
    return None


class BatchRun:
    def __init__(self, args: Namespace, output: Output, bar: tqdm) -> None:
        self.args, self.output, self.bar = args, output, bar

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

    def _request(self, values: object) -> Request:
        fields = request_fields(values, "the row", self.args.requests.parent)
        require_texts(fields, "the row")
        if fields.get("id") is None:
            raise ValueError("the row has no id, which names its folder")
        steps = {"num_inference_steps": self.args.steps}
        return make_request(fields | steps, lambda: OFFICIAL_SEED)

    def _song_rows(self, rows: Iterator[Row]) -> Iterator[SongRow]:
        for number, row in enumerate(rows):
            name = None
            try:
                values = row.parse()
                if name := _id_of(values):
                    self.output.claim(name, row.line)
                with collect_warnings() as warnings:
                    request = self._request(with_json_types(values))
            except Exception as error:
                self._record(number, row.line, name, "failed", describe(error, self.args))
            else:
                self._log(logging.WARNING, row.line, name, warnings)
                yield SongRow(number, row.line, request)

    def _is_to_do(self, row: SongRow, weights: str) -> bool:
        try:
            if not self.output.has(row.request, weights):
                return True
        except OSError as error:
            self._record(row.number, row.line, row.request.id, "failed", describe(error, self.args))
        else:
            self._record(row.number, row.line, row.request.id, "kept")
        return False

    def finish(self, rows: Iterator[Row], total: int | None) -> None:
        song_rows = self._song_rows(rows)
        if (first := next(song_rows, None)) is None:
            return  # No row is worth loading the weights for.
        pool = LocalPool(self.args) if self.args.ray is None else RayPool(self.args, total)
        with closing(pool):
            to_do = (row for row in chain([first], song_rows) if self._is_to_do(row, pool.weights))
            for row, (_, song, error, warnings) in pool.make(to_do):
                self._log(logging.WARNING, row.line, row.request.id, warnings)
                try:
                    if song is not None:
                        self.output.save(song, pool.weights)
                except (FileExistsError, ValueError) as refusal:  # A full disk, though, would fail every song.
                    error = describe(refusal, self.args)
                self._record(row.number, row.line, row.request.id, "failed" if error else "made", error)
