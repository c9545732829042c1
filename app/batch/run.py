"""Takes the rows of a batch file to the workers, and their songs to the output."""

import logging
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import chain
from typing import Any

from ...song.arguments import make_request
from ...song.request import OFFICIAL_SEED, Request, request_fields, require_texts
from ..cli import describe
from .cluster import RayCrew
from .output import Output
from .rows import Row
from .worker import Job, LocalCrew

logger = logging.getLogger("yue2_hf")


def _id_of(values: Any) -> str | None:
    """Also of a row that is otherwise bad: it keeps its id, so that mending it does not clash with a later row."""
    if isinstance(values, dict):
        with suppress(ValueError):
            return Request("", "", id=next((one for key, one in values.items() if key.strip().lower() == "id"), "")).id
    return None


class BatchRun:
    def __init__(self, args: Namespace, output: Output, bar: Any) -> None:
        self.args, self.output, self.bar = args, output, bar

    def _record(self, number: int, line: int, name: str | None, status: str, error: str | None = None) -> None:
        self.output.record(number, line, name, status, error)
        if error is not None:
            with self.bar.external_write_mode():
                logger.error(f"line {line}{f' ({name})' if name else ''}: {error}")
            self.bar.set_postfix(failed=self.output.counts["failed"], refresh=False)
        self.bar.update()

    def _request(self, values: Any) -> Request:
        fields = request_fields(values, "the row", self.args.requests.parent)
        require_texts(fields, "the row")
        if fields.get("id") is None:
            raise ValueError("the row has no id, which names its folder")
        steps = {"num_inference_steps": self.args.steps}
        return make_request(fields | steps, lambda: OFFICIAL_SEED)

    def _jobs(self, rows: Iterator[Row]) -> Iterator[Job]:
        for number, row in enumerate(rows):
            name = None
            try:
                values = row.parse()
                if name := _id_of(values):
                    self.output.claim(name, row.line)
                request = self._request(values)
            except Exception as error:
                self._record(number, row.line, name, "failed", describe(error, self.args))
            else:
                yield Job(number, row.line, request)

    def _is_to_do(self, job: Job, weights: str) -> bool:
        try:
            if not self.output.has(job.request, weights):
                return True
        except OSError as error:
            self._record(job.number, job.line, job.request.id, "failed", describe(error, self.args))
        else:
            self._record(job.number, job.line, job.request.id, "kept")
        return False

    def finish(self, rows: Iterator[Row], total: int | None) -> None:
        jobs = self._jobs(rows)
        if (first := next(jobs, None)) is None:
            return  # No row is worth loading the weights for.
        crew = LocalCrew(self.args) if self.args.ray is None else RayCrew(self.args, total)
        with closing(crew):
            to_do = (job for job in chain([first], jobs) if self._is_to_do(job, crew.weights))
            for job, (_, song, error) in crew.make(to_do):
                try:
                    if song is not None:
                        self.output.save(song, crew.weights)
                except (FileExistsError, ValueError) as refusal:  # A full disk, though, would fail every song.
                    error = describe(refusal, self.args)
                self._record(job.number, job.line, job.request.id, "failed" if error else "made", error)
