"""Serves the page, with all that Gradio would send out or hand out turned off."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import gradio as gr
from accelerate.utils import patch_environment
from starlette.middleware import Middleware
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..network import LOCAL_ONLY, is_allowed, is_from_another_site
from .actions import Studio
from .page.layout import Page

PAGE = Path(__file__).with_name("page")
# Room for the longest recording, 20 minutes, as a 24-bit WAV. The readers of scores have lower limits of their own.
MAX_UPLOAD_BYTES = 512 * 2**20
# The browser then loads nothing from another host, whatever Gradio's own page asks for.
POLICY = b"default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'self'"
# Gradio calls this itself while it starts, without a key. It answers only true or false.
STARTUP_PATH = "/gradio_api/startup-events"
NEEDS_KEY = "This studio needs its key. Open the link that it printed when it started, which ends in ?key=..."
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
    """Stands before every route. It refuses strangers, and files from outside `folder`, URLs among them."""

    def __init__(self, app: ASGIApp, folder: Path, key: str | None, port: int) -> None:
        # Cookies know no ports, and two studios on one machine each need their own.
        self.app, self.folder, self.key, self.cookie = app, folder.resolve(), key, f"yue2-studio-{port}"

    def _intercept(self, connection: HTTPConnection) -> Response | None:
        """The reply to a request that must not reach the page; None for any other."""
        path = connection.scope["path"]
        if path == STARTUP_PATH:
            return None
        in_link = connection.query_params.get("key") if self.key and path == "/" else None
        if not is_allowed(connection, self.key, in_link or connection.cookies.get(self.cookie, "")):
            return PlainTextResponse(NEEDS_KEY, 401) if self.key else PlainTextResponse(f"Refused: {LOCAL_ONLY}.", 403)
        if in_link:
            # The key leaves the address bar, from where it would be copied and bookmarked.
            reply = RedirectResponse("./", 303)
            reply.set_cookie(self.cookie, in_link, httponly=True, secure=connection.url.is_secure, samesite="lax")
            return reply
        asked = re.search(r"/gradio_api/(?:file[=/]|proxy=)(.*)", path, re.DOTALL)
        is_foreign = asked and not Path(os.path.normpath(asked[1])).is_relative_to(self.folder)
        return PlainTextResponse("Not allowed.", 403) if is_foreign or is_from_another_site(connection) else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (b"content-security-policy", POLICY)]
            await send(message)

        reply = None if scope["type"] == "lifespan" else self._intercept(HTTPConnection(scope))
        await (reply or self.app)(scope, receive, send_with_policy)


@contextmanager
def serve_page(studio: Studio, host: str, port: int, key: str | None = None) -> Iterator[str]:
    """Yields the page's URL. Without a key it answers this machine alone, whatever `host` is."""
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
                max_file_size=MAX_UPLOAD_BYTES,
                app_kwargs={"middleware": [Middleware(Guard, folder=cache, key=key, port=port)]},
                prevent_thread_lock=True,
                quiet=True,
                # Stated, or Gradio's environment variables could open a tunnel, or ports that have no guard.
                share=False,
                num_workers=0,
                ssr_mode=False,
                mcp_server=False,
                run_history=False,
                enable_monitoring=False,
            )
            yield url
        finally:
            studio.stop()
            blocks.close(verbose=False)
