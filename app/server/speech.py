"""The reply of the speech route. It makes its song while the connection is open, and cancels it when that closes."""

import asyncio
import base64
import json
import secrets
from collections.abc import AsyncIterator

from fastapi import Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from fastapi.sse import EventSourceResponse, format_sse_event
from starlette.types import Receive

from ...protocol_yue2 import MUSIC
from ...song.release import Release
from ...song.request import Request
from ...song.song import Song
from ...workflows.events import Chunk, Done, Ended, Event, Failed, StageDone, Warned
from ...workflows.song_task import SongTask
from ...workflows.streaming import StreamTask
from .bodies import SpeechBody
from .errors import ApiError, report_failure, report_warning
from .formats import UNCOMPRESSED, encode_pcm, encode_song, encode_uncompressed, make_headers
from .replies import SpeechReport
from .worker import EngineThread

KEPT_REPORTS = 1000


def start_report(reports: dict[str, SpeechReport], warnings: list[str]) -> SpeechReport:
    """Audio has no place for a last word, and uvicorn sends no trailers. So a client can ask afterwards."""
    for name in [name for name, report in reports.items() if report.status != "running"][:-KEPT_REPORTS]:
        del reports[name]
    report = SpeechReport(id=f"speech_{secrets.token_hex(16)}", warnings=list(map(report_warning, warnings)))
    return reports.setdefault(report.id, report)


def update_report(report: SpeechReport, event: Event) -> None:
    if isinstance(event, Warned):
        report.warnings.append(report_warning(event.message))
    elif isinstance(event, StageDone) and (event.song.truncated or event.song.has(MUSIC.name)):
        report.truncated = bool(event.song.truncated)
    elif isinstance(event, Ended):
        report.status = "completed" if isinstance(event, Done) else "cancelled"


async def make_reply(
    worker: EngineThread, speech: SpeechBody, request: Request, report: SpeechReport, receive: Receive
) -> Response:
    name = speech.response_format
    task = (StreamTask if speech.streams and name in UNCOMPRESSED else SongTask)(worker.pipe, Song(request))
    parts = make_audio(worker, task, name, report, receive)
    # The headers wait for the first audio, so that an early failure still gets its status.
    first = await anext(parts, b"")
    headers = make_headers(name, request.seed, report.truncated, report.warnings) | {"X-Request-Id": report.id}
    if not speech.streams:
        return Response(first, headers=headers)

    async def all_parts() -> AsyncIterator[bytes]:
        yield first
        async for part in parts:
            yield part

    if speech.stream_format != "sse":
        # An error leaves this reply without its end, which tells the client that the song is not whole.
        return StreamingResponse(all_parts(), headers=headers)
    headers |= {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
    return EventSourceResponse(make_events(all_parts(), task, name, report), headers=headers)


async def make_audio(
    worker: EngineThread, task: SongTask, name: str, report: SpeechReport, receive: Receive
) -> AsyncIterator[bytes]:
    """The song in the format `name`: a stream's chunks as they come, or else all of it at once."""
    loop, events = asyncio.get_running_loop(), asyncio.Queue[Event]()

    def on_event(event: Event) -> None:
        update_report(report, event)
        if isinstance(event, Chunk | Ended):
            loop.call_soon_threadsafe(events.put_nowait, event)

    try:
        await run_in_threadpool(worker.submit, task, on_event)  # It tokenizes the request.
    except BaseException:
        report.status = "failed"
        raise
    # The body has been read, so the only message left is that of a closed connection.
    disconnect, has_begun = asyncio.ensure_future(receive()), False
    disconnect.add_done_callback(lambda _: task.cancel())
    try:
        while isinstance(event := await events.get(), Chunk):
            yield encode_pcm(event.audio) if has_begun else encode_uncompressed(event.audio, name, is_whole=False)
            has_begun = True
    finally:
        has_left = disconnect.done()
        disconnect.cancel()
    if isinstance(event, Failed) or not (isinstance(event, Done) or has_left):
        stopped = ApiError(503, "engine_stopped", "the server was stopped before the song was finished")
        error = report_failure(event.error if isinstance(event, Failed) else stopped)
        report.status, report.error = "failed", error.details
        raise error
    if isinstance(event, Done) and not has_begun:
        yield await run_in_threadpool(encode_song, event.song, name, Release())


async def make_events(
    parts: AsyncIterator[bytes], task: SongTask, name: str, report: SpeechReport
) -> AsyncIterator[bytes]:
    def format_event(kind: str, **fields: object) -> bytes:
        return format_sse_event(event=kind, data_str=json.dumps({"type": kind, **fields}))

    try:
        async for part in parts:
            yield format_event("speech.audio.delta", audio=base64.b64encode(part).decode(), response_format=name)
    except ApiError as error:
        yield format_event("speech.audio.error", error=dict(error.details), warnings=report.warnings)
    else:
        prompt, codes = len(task.song.prompt_ids or []), 0 if task.song.codes is None else len(task.song.codes)
        usage = {"input_tokens": prompt, "output_tokens": codes, "total_tokens": prompt + codes}
        yield format_event("speech.audio.done", usage=usage, truncated=report.truncated, warnings=report.warnings)
