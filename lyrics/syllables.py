"""Counts the syllables of lyrics."""

import re
import unicodedata

# Chinese characters, kana and Hangul. Small kana are left out, since they only modify the syllable before.
ONE_SYLLABLE = re.compile(
    r"(?![ぁぃぅぇぉゃゅょァィゥェォャュョ])[\u3041-\u3096\u30a1-\u30fa\u3400-\u9fff\uac00-\ud7a3]"
)
VOWELS = re.compile("[aeiouyæøœ]+|[аеиоуыэюяіє]|[αεηιουω]+")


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
