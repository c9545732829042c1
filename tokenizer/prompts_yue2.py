"""Builds the text of a prompt, and checks the style, lyrics and score that go into it. It needs no torch."""

from ..common.errors import RequestError

INSTRUCTIONS = {
    "full": "Generate a chord-annotated ABC transcription, "
    "then generate music with codec tokens from the given conditions.",
    "melody": "Generate a melody-only ABC transcription without chord symbols, "
    "then generate music with codec tokens from the given conditions.",
    "off": "Generate music with codec tokens from the given conditions.",
}
# Several times what the model's 24,576 positions hold in any language.
MAX_CHARACTERS = 500_000


def check_text(name: str, text: object) -> str:
    if not isinstance(text, str):
        raise RequestError(f"{name} must be a string, not {text!r:.60}")
    if len(text) > MAX_CHARACTERS:
        raise RequestError(f"{name} cannot fit: it has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"{name} is not valid Unicode at character {error.start + 1}") from None
    return text


def check_song_text(style: object, lyrics: object, cot: object, abc: object) -> None:
    check_text("style", style)
    check_text("lyrics", lyrics)
    if not isinstance(cot, str) or cot not in INSTRUCTIONS:
        raise RequestError(f"cot must be 'full', 'melody' or 'off', not {cot!r:.60}")
    if abc is not None:
        if not check_text("abc", abc).strip():
            raise RequestError("abc is blank; leave it out to have the model write the score")
        if cot == "off":
            raise RequestError("cot 'off' uses no score, so it cannot go with abc")


def request_text(style: str, lyrics: str, cot: str) -> str:
    return f"{INSTRUCTIONS[cot]}\n[Tags]\n{style}\n[Lyrics]\n{lyrics}\n"
