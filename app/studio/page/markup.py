"""The page's own HTML. Whatever a user or a file wrote is escaped here, and none of it goes through Markdown."""

import base64
import html
from collections.abc import Iterable
from functools import lru_cache

from ....protocol_yue2 import MUSIC, SCORE
from ....score.formats.svg import engrave
from ....score.score import Score
from ....song.listing import SongSummary
from ..downloads import Take
from ..edits import audio_seconds, music_seconds
from ..form import format_clock, to_sentence
from ..operation import describe_error

# In Verovio's units: two or three bars to a line, so that a phone shows the notes at a readable size.
PHONE_PAGE_WIDTH = 950
STYLE_CHARACTERS = 40
# The shortest silence after the music that is worth a mention.
NOTABLE_SECONDS = 0.1
BANNER = '<p class="note">Synthetic weights: every take is noise, and may run for six minutes without a length.</p>'
LISTEN = '<a href="#takes">Listen</a>'
NO_SHEET = (
    '<div class="sheet empty"><p>Render writes a score by itself, and it appears here.</p>'
    "<p>To shape it first, plan one, record one, or open a file.</p></div>"
)
STALE_PLAN = (
    '<div class="sheet empty"><p>The style or the lyrics have changed, so Render will write a new score.</p>'
    "<p>To sing them to the last song's score, keep it.</p></div>"
)


def escape(words: str) -> str:
    # Gradio's HTML is a template, in which these signs have a meaning too.
    return html.escape(words).translate({ord(sign): f"&#{ord(sign)};" for sign in "${}`\\"})


def format_notes(messages: Iterable[str]) -> str:
    """Each message once: the takes of one song tend to share their warnings."""
    paragraphs = "".join(f'<p class="note">{escape(note)}</p>' for note in dict.fromkeys(map(to_sentence, messages)))
    return f'<div class="notes">{paragraphs}</div>' if paragraphs else ""


def fold_notes(messages: Iterable[str]) -> str:
    """Notes for the bar. On a phone they would cover the page, so there the style sheet shows them folded."""
    notes = dict.fromkeys(map(to_sentence, messages))
    summary = f"<summary>{len(notes)} note{'s' * (len(notes) > 1)}</summary>"
    return f"{format_notes(notes)}<details>{summary}{format_notes(notes)}</details>" if notes else ""


def format_status(message: str, failed: bool = False, link: str = "") -> str:
    if failed:
        return f'<p class="error" role="alert">{escape(message)}</p>'
    return f'<p role="status">{escape(message)} {link}</p>' if message else ""


def format_error(error: Exception) -> str:
    return format_status(describe_error(error), failed=True)


def format_progress(message: str, share: float | None) -> str:
    value = "" if share is None else f' value="{share:.3f}"'
    return f"{format_status(f'{message}…')}<progress{value}></progress>"


def _describe_score(score: Score) -> str:
    return f"{score.key}, {score.meter}, {score.bpm} bpm"


def _to_data_url(svg: bytes) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"


@lru_cache(4)  # Typing lyrics asks for the same score again and again.
def draw_sheet(score: Score) -> str:
    """As an image, in which a browser runs no script and loads nothing."""
    wide, narrow = _to_data_url(engrave(score._music)), _to_data_url(engrave(score._music, PHONE_PAGE_WIDTH))
    images = f'<source media="(max-width: 640px)" srcset="{narrow}"><img alt="Sheet music" src="{wide}">'
    facts = escape(f"Render sings this score: {_describe_score(score)}, {format_clock(score.seconds)}")
    return f'<div class="sheet"><picture>{images}</picture></div><small>{facts}</small>'


def label_take(name: str, song: SongSummary) -> str:
    """A take's line in the lists. It is plain text, which Gradio escapes."""
    length = "no audio yet" if song.seconds is None else format_clock(song.seconds)
    parts = [name, song.title or " ".join(song.style.split())[:STYLE_CHARACTERS], length, f"seed {song.seed}"]
    return " · ".join(parts if song.origin == "generate" else [*parts, song.origin])


def _describe_truncation(take: Take) -> list[str]:
    """A song has one mark for music that a cap cut off and for music that the model ended early."""
    song, request = take.song, take.song.request
    facts = ["its score was cut short"] if SCORE.name in song.truncated else []
    if MUSIC.name in song.truncated:
        is_below_cap = song.codes is not None and len(song.codes) < request.semantic_sampling.max_tokens
        if take.score is not None and is_below_cap and not (request.audio_duration or request.verbatim):
            return [*facts, f"the model ended it early: its score lasts {format_clock(take.score.seconds)}"]
        facts.append("cut off at the length limit")
    return facts


def summarize_take(letter: str, take: Take) -> str:
    song, facts = take.song, [] if take.score is None else [_describe_score(take.score)]
    facts.append(f"seed {song.request.seed}")
    if song.audio is None:
        facts.append("no audio yet: open it in the editor and render it")
    else:
        facts.append(f"{audio_seconds(song):.1f} s")
        if song.codes is not None and audio_seconds(song) - music_seconds(song) >= NOTABLE_SECONDS:
            facts.append(f"the music ends at {music_seconds(song):.1f} s")
    facts += _describe_truncation(take)
    name = take.name if song.request.title is None else f"{song.request.title} ({take.name})"
    return f"<b>{letter}: {escape(name)}</b><br>{escape(' · '.join(facts))}"
