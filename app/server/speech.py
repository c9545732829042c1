"""A reply that makes its song. It lasts as long as the connection, and the song no longer."""

import asyncio
from collections import deque

from fastapi import Response
from fastapi.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from ...song.audio import Floats
from ...song.song import Song
from ...workflows.queue import Ticket
from ...workflows.streaming import Streaming
from ...workflows.work import Work
from .bodies import Speech
from .errors import failure
from .formats import audio_headers, encoded, pcm, wav_header
from .worker import Worker


class SpeechResponse(Response):
    def __init__(self, worker: Worker, speech: Speech) -> None:
        super().__init__()
        self.worker, self.speech = worker, speech

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop, news, ended = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
        work = (Streaming if self.speech.stream else Work)(self.worker.pipe)
        chunks: deque[Floats] = work.chunks if isinstance(work, Streaming) else deque()

        def on_progress(ticket: Ticket) -> None:
            if chunks:
                loop.call_soon_threadsafe(news.set)

        def end() -> None:
            ended.set()
            news.set()

        def on_end(ticket: Ticket) -> None:
            loop.call_soon_threadsafe(end)

        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self.worker.cancel(ticket)

        ticket = Ticket.to_finish(Song(self.speech.request), work, on_progress=on_progress, on_stage=on_progress)
        self.worker.submit(ticket, on_end)
        watcher, started = asyncio.create_task(cancel_on_disconnect()), False
        try:
            while chunks or not ended.is_set():
                if chunks:
                    await self._send_chunk(send, chunks.popleft(), first=not started)
                    started = True
                else:
                    await news.wait()
                    news.clear()
        finally:
            watcher.cancel()
            if not ended.is_set():
                self.worker.cancel(ticket)

        if ticket.error is not None:
            error = failure(ticket.error)
            if not started:
                raise error
            # A stream that is left without its end tells the client that the song is not whole.
        elif started and not ticket.cancelled:
            await send({"type": "http.response.body", "body": b""})
        elif not ticket.cancelled:
            song, name = ticket.song, self.speech.format
            assert song.audio is not None
            headers = audio_headers(name, song.request.seed, bool(song.truncated))
            await Response(await run_in_threadpool(encoded, song.audio, name), headers=headers)(scope, receive, send)

    async def _send_chunk(self, send: Send, audio: Floats, first: bool) -> None:
        """The headers wait for the first audio, so that an early failure still gets its status."""
        data = pcm(audio)
        if first:
            headers = audio_headers(self.speech.format, self.speech.request.seed, None)
            raw = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
            await send({"type": "http.response.start", "status": 200, "headers": raw})
            data = wav_header(len(audio)) + data if self.speech.format == "wav" else data
        await send({"type": "http.response.body", "body": data, "more_body": True})
