"""Counts the syllables of lyrics."""

import re
import unicodedata

from .stanzas import stanzas

# Chinese characters, kana and Hangul. Small kana are left out, since they only modify the syllable before.
ONE_SYLLABLE = re.compile(
    r"(?![ぁぃぅぇぉゃゅょァィゥェォャュョ])[\u3041-\u3096\u30a1-\u30fa\u3400-\u9fff\uac00-\ud7a3]"
)
VOWELS = re.compile("[aeiouyæøœ]+|[аеиоуыэюяіє]|[αεηιουω]+")
FASTEST_SYLLABLES_PER_SECOND = 6


def count_syllables(text: str) -> int:
    """Estimate the number of syllables.

    Each run of vowels counts, except for a silent e as in English. In a script whose vowels are not listed, two letters
    count as one syllable.
    """
    rest, count = ONE_SYLLABLE.subn(" ", unicodedata.normalize("NFKC", text))
    bare = "".join(one for one in unicodedata.normalize("NFD", rest.lower()) if not unicodedata.combining(one))
    for word in re.findall(r"[^\W\d_]+", re.sub("['’]", "", bare)):
        vowels = len(VOWELS.findall(word)) - bool(re.search("[aeiouy][^aeiouy]e$", word))
        count += vowels or (1 if word.isascii() else len(word) // 2)
    return count


def pace_warnings(lyrics: str, seconds: float) -> list[str]:
    """A warning if the lyrics are too long to sing in `seconds`."""
    syllables = sum(count_syllables(stanza.words) for stanza in stanzas(lyrics))
    if syllables <= FASTEST_SYLLABLES_PER_SECOND * seconds:
        return []
    return [f"about {syllables} syllables cannot all be sung in {seconds:g} seconds"]
