"""The reply of the speech route. It makes its song while the connection is open, and cancels it when that closes."""

import asyncio

from fastapi import Response
from fastapi.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from ...song.audio import Floats
from ...song.request import Request
from ...song.song import Song
from ...workflows.events import Chunk, Done, Ended, Event, Failed
from ...workflows.song_task import SongTask
from ...workflows.streaming import Streaming
from .bodies import SpeechBody
from .errors import failure
from .formats import audio_headers, encoded, pcm, wav_header
from .worker import EngineThread


class SpeechResponse(Response):
    def __init__(self, worker: EngineThread, speech: SpeechBody, request: Request) -> None:
        super().__init__()
        self.worker, self.speech, self.request = worker, speech, request
        self.started = False  # Whether the headers have been sent.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        end = await self._make_song(receive, send)
        if isinstance(end, Failed):
            error = failure(end.error)
            if not self.started:
                raise error
            # A stream that is left without its end tells the client that the song is not whole.
        elif isinstance(end, Done) and self.started:
            await send({"type": "http.response.body", "body": b""})
        elif isinstance(end, Done):
            assert end.song.audio is not None
            name = self.speech.response_format
            headers = audio_headers(name, self.request.seed, bool(end.song.truncated))
            data = await run_in_threadpool(encoded, end.song.audio, name)
            await Response(data, headers=headers)(scope, receive, send)

    async def _make_song(self, receive: Receive, send: Send) -> Ended:
        """Send the song's chunks as they come, and return its last event."""
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Event]()
        task = SongTask(Song(self.request), Streaming(self.worker.pipe) if self.speech.streams else None)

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
                await self._send_chunk(send, event.audio)
        finally:
            watcher.cancel()
            task.cancel()
        assert isinstance(event, Ended)
        return event

    async def _send_chunk(self, send: Send, audio: Floats) -> None:
        """The headers wait for the first audio, so that an early failure still gets its status."""
        data, name = pcm(audio), self.speech.response_format
        if not self.started:
            headers = audio_headers(name, self.request.seed, None)
            raw = [(key.lower().encode(), value.encode()) for key, value in headers.items()]
            await send({"type": "http.response.start", "status": 200, "headers": raw})
            self.started = True
            if name == "wav":
                data = wav_header(len(audio)) + data
        await send({"type": "http.response.body", "body": data, "more_body": True})
