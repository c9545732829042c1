"""The reply of the speech route. It makes its song while the connection is open, and cancels it when that closes."""

import asyncio
import base64
import json

from fastapi import Response
from fastapi.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from ...song.request import Request
from ...song.song import Song
from ...workflows.events import Chunk, Done, Ended, Event, Failed
from ...workflows.song_task import SongTask
from ...workflows.streaming import StreamTask
from .bodies import SpeechBody
from .errors import ApiError, failure
from .formats import COMPRESSED, audio_headers, encoded, pcm, wav_header
from .worker import EngineThread


def server_sent_event(kind: str, **fields: object) -> bytes:
    kind = f"speech.audio.{kind}"
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()


def usage(song: Song) -> dict[str, int]:
    prompt, drawn = len(song.prompt_ids or []), 0 if song.codes is None else len(song.codes)
    return {"input_tokens": prompt, "output_tokens": drawn, "total_tokens": prompt + drawn}


class SpeechResponse(Response):
    def __init__(self, worker: EngineThread, speech: SpeechBody, request: Request) -> None:
        super().__init__()
        self.worker, self.speech, self.request = worker, speech, request
        self.format, self.sends_events = speech.response_format, speech.stream_format == "sse"
        self.started = False  # Whether the headers have been sent.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        end = await self._make_song(receive, send)
        if isinstance(end, Failed):
            await self._fail(send, failure(end.error))
        elif isinstance(end, Done):
            if not self.started:
                assert end.song.audio is not None
                data = await run_in_threadpool(encoded, end.song.audio, self.format)
                if not self.sends_events:
                    headers = audio_headers(self.format, self.request.seed, bool(end.song.truncated))
                    await Response(data, headers=headers)(scope, receive, send)
                    return
                await self._send_audio(send, data)
            last = server_sent_event("done", usage=usage(end.song)) if self.sends_events else b""
            await send({"type": "http.response.body", "body": last})

    async def _fail(self, send: Send, error: ApiError) -> None:
        """A stream of audio is left without its end, which tells the client that the song is not whole."""
        if not self.started:
            raise error
        if self.sends_events:
            await send({"type": "http.response.body", "body": server_sent_event("error", error=error.details())})

    async def _make_song(self, receive: Receive, send: Send) -> Ended:
        """Send the song's chunks as they come, and return its last event."""
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Event]()
        in_chunks = self.speech.streams and self.format not in COMPRESSED
        task = (StreamTask if in_chunks else SongTask)(self.worker.pipe, Song(self.request))

        def listener(event: Event) -> None:
            if isinstance(event, Chunk | Ended):
                loop.call_soon_threadsafe(events.put_nowait, event)

        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            task.cancel()

        await run_in_threadpool(self.worker.submit, task, listener)  # It tokenizes the request.
        watcher = asyncio.create_task(cancel_on_disconnect())
        try:
            while isinstance(event := await events.get(), Chunk):
                header = wav_header(len(event.audio)) if self.format == "wav" and not self.started else b""
                await self._send_audio(send, header + pcm(event.audio))
        finally:
            watcher.cancel()
            task.cancel()
        assert isinstance(event, Ended)
        return event

    async def _send_audio(self, send: Send, data: bytes) -> None:
        """The headers wait for the first audio, so that an early failure still gets its status."""
        if not self.started:
            headers = audio_headers(self.format, self.request.seed, None)
            if self.sends_events:
                headers |= {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
            raw = [(key.lower().encode(), value.encode()) for key, value in headers.items()]
            await send({"type": "http.response.start", "status": 200, "headers": raw})
            self.started = True
        if self.sends_events:
            data = server_sent_event("delta", audio=base64.b64encode(data).decode(), response_format=self.format)
        await send({"type": "http.response.body", "body": data, "more_body": True})
