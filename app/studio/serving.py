"""Serves the page, with all that Gradio would send out or hand out turned off."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import gradio as gr
from accelerate.utils import patch_environment
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...score.formats.musicxml_file import MAX_XML_BYTES
from ..network import is_local_host, is_loopback
from .actions import Studio
from .page.layout import Page

PAGE = Path(__file__).with_name("page")
# The browser then loads nothing from another host, whatever Gradio's own page asks for.
POLICY = b"default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'self'"
NO_ANALYTICS = {
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Otherwise Gradio tabulates all events so far after each one, and every keystroke is an event.
    "GRADIO_ANALYTICS_CACHE_FREQUENCY": str(10**9),
}
# Gradio's own hints, placeholders and orange are too pale to read. These have a contrast of 4.5:1 or more.
THEME = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"]).set(
    body_text_color_subdued="*neutral_600",
    body_text_color_subdued_dark="*neutral_300",
    input_placeholder_color="*neutral_500",
    input_placeholder_color_dark="*neutral_400",
    color_accent="*primary_700",
    button_primary_background_fill="*primary_700",
    button_primary_background_fill_dark="*primary_700",
    button_primary_background_fill_hover="*primary_800",
    button_primary_background_fill_hover_dark="*primary_800",
    button_cancel_background_fill="#b91c1c",
    link_text_color="*secondary_700",
    link_text_color_dark="*secondary_400",
)


class Guard:
    """Refuses files from outside `folder`, URLs among them, and on loopback a request under another site's name."""

    def __init__(self, app: ASGIApp, folder: Path, local: bool) -> None:
        self.app, self.folder, self.local = app, folder.resolve(), local

    def _allows(self, scope: Scope) -> bool:
        if self.local and not is_local_host(Headers(scope=scope).get("host", "")):
            return False
        asked = re.search(r"/gradio_api/(?:file[=/]|proxy=)(.*)", scope["path"], re.DOTALL)
        return not asked or Path(os.path.normpath(asked[1])).is_relative_to(self.folder)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (b"content-security-policy", POLICY)]
            await send(message)

        refused = scope["type"] == "http" and not self._allows(scope)
        await (PlainTextResponse("Not allowed.", 403) if refused else self.app)(scope, receive, send_with_policy)


@contextmanager
def serve_page(studio: Studio, host: str, port: int) -> Iterator[str]:
    """Yields the page's URL."""
    # Gradio serves all of its cache, which by default it shares with every other Gradio app.
    cache = studio.downloads.folder.resolve()
    with patch_environment(GRADIO_TEMP_DIR=str(cache), **NO_ANALYTICS):
        blocks = Page(studio).blocks
        try:
            _, url, _ = blocks.launch(
                server_name=f"[{host.strip('[]')}]" if ":" in host else host,
                server_port=port,
                theme=THEME,
                css_paths=PAGE / "studio.css",
                head=f"<script>{(PAGE / 'studio.js').read_text(encoding='utf-8')}</script>",
                footer_links=[],
                max_file_size=MAX_XML_BYTES,
                app_kwargs={"middleware": [Middleware(Guard, folder=cache, local=is_loopback(host))]},
                prevent_thread_lock=True,
                quiet=True,
                share=False,
                ssr_mode=False,
                mcp_server=False,
                run_history=False,
                enable_monitoring=False,
            )
            yield url
        finally:
            studio.stop()
            blocks.close(verbose=False)
