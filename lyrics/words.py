"""Lyrics and transcripts as the units that are compared: words, or characters where a script has no spaces."""

import functools
import re
import unicodedata
from collections.abc import Callable

from .stanzas import BRACKETED
from .syllables import HAN
from .tidying import extract_words

KANA = "\u3041-\u30ff"
HANGUL = "\uac00-\ud7a3"
# With Thai, Lao, Burmese and Khmer.
UNSPACED = f"{HAN}{KANA}\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
UNIT = re.compile(f"[{UNSPACED}]|[^\\s{UNSPACED}]+")
TAG = re.compile(rf"{BRACKETED.pattern}|【[^【】\n]{{0,200}}】|［[^［］\n]{{0,200}}］")
HIRAGANA = {code: code - 0x60 for code in range(0x30A1, 0x30F7)}


@functools.cache
def _load_simplifier() -> Callable[[str], str]:
    import opencc

    return opencc.OpenCC("t2s").convert


def split_units(text: str) -> list[str]:
    """Without case and punctuation. Whisper picks freely between the two Chinese scripts, and the two kana."""
    text = re.sub("['’‘ʼ`´\u00ad]", "", text)
    text = unicodedata.normalize("NFKC", text).casefold().translate(HIRAGANA)
    text = "".join(one if unicodedata.category(one)[0] in "LMN" else " " for one in text)
    return UNIT.findall(_load_simplifier()(text) if re.search(f"[{HAN}]", text) else text)


def lyric_lines(lyrics: str) -> list[str]:
    """The lines that have something to sing, without tags, headings, chords and times."""
    lines = (" ".join(TAG.sub(" ", line).split()) for line in extract_words(lyrics))
    return [line for line in lines if split_units(line)]


def languages_by_script(lyrics: str) -> tuple[str, ...]:
    """The Whisper languages that the lyrics' script allows; empty if it says nothing."""
    found = split_units(" ".join(lyric_lines(lyrics)))
    han, kana, hangul = (sum(bool(re.match(f"[{script}]", one)) for one in found) for script in (HAN, KANA, HANGUL))
    if 2 * (han + kana + hangul) <= len(found):
        return ()
    return ("ko",) if hangul > han + kana else ("ja",) if 10 * kana > han else ("zh", "yue")
