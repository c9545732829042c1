"""The page's own HTML. Whatever a user or a file wrote is escaped here, and none of it goes through Markdown."""

import base64
import html
from collections.abc import Iterable

from ...score.score import Score
from .library import clock

CSS = """
.gradio-container { padding-bottom: 150px !important; }
#bar { position: fixed; inset: auto 0 0 0; z-index: 1000; padding: 6px 32px; align-items: center; flex-wrap: nowrap;
  background: var(--background-fill-secondary); border-top: 1px solid var(--border-color-primary); }
#status { max-height: 130px; overflow-y: auto !important; overflow-wrap: anywhere; }
#status p { margin: 0; }
#status progress { width: 100%; display: block; height: 8px; accent-color: var(--color-accent); }
#status .error, #status .note, .banner { padding: 4px 10px; border-radius: 4px; color: #422006; background: #fef3c7; }
#status .note { margin-top: 3px; font-size: 0.9em; }
#status .error { color: #7f1d1d; background: #fee2e2; }
.sheet { height: 460px; overflow-y: auto; background: white; border: 1px solid var(--border-color-primary);
  border-radius: 6px; }
.sheet img { width: 100%; margin: 0; }
.sheet p { color: #57534e; text-align: center; margin-top: 200px; }
#files .label-clear-button, #timed .label-clear-button { display: none; }
#score textarea { font-family: var(--font-mono); }
"""
BANNER = (
    '<p class="banner"><b style="color: inherit">Synthetic weights.</b> '
    "Every take will be noise, not music, and may run for six minutes unless you set a length.</p>"
)


def text(words: str) -> str:
    # Gradio's HTML is a template, in which these signs have a meaning too.
    return html.escape(words).translate({ord(sign): f"&#{ord(sign)};" for sign in "${}`\\"})


def status(message: str, notes: Iterable[str] = (), failed: bool = False) -> str:
    head = f'<p class="error" role="alert">{text(message)}</p>' if failed else f'<p role="status">{text(message)}</p>'
    return head + "".join(f'<p class="note">{text(note)}</p>' for note in notes)


def progress(message: str, share: float | None) -> str:
    value = "" if share is None else f' value="{share:.3f}"'
    return f"{status(f'{message}…')}<progress{value}></progress>"


def no_sheet(message: str = "The sheet music appears here once you plan a score or drop in a file.") -> str:
    return f'<div class="sheet"><p>{text(message)}</p></div>'


def sheet(score: Score, svg: bytes) -> str:
    """As an image, in which a browser runs no script and loads nothing."""
    facts = text(f"{score.key}, {score.meter}, {score.bpm} bpm, {clock(score.seconds)}")
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return f'<div class="sheet"><img alt="Sheet music" src="{source}"></div><small>{facts}</small>'
