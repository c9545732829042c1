"""Splits lyrics into syllables by their spelling.

The counts decide how a tune is laid out, so they rest on no optional library: a request must give the same song
wherever it runs. docs/scores.md compares them with the libraries'.
"""

import re
import unicodedata
from itertools import pairwise
from typing import NamedTuple

from .stanzas import BRACKETED, Stanza, stanzas

FASTEST_SYLLABLES_PER_SECOND = 6
HAN = "\u3005\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"
KANA = "\u3041-\u3096\u30a1-\u30fa"
# Japanese is sung by the mora, and a kanji has one to four of them.
MORAS_PER_KANJI = 1.7
# A Chinese character, a kana or a Hangul block. A small kana or a length mark only modifies the one before.
BLOCK = rf"[{HAN}{KANA}\uac00-\ud7a3][ぁぃぅぇぉゃゅょァィゥェォャュョー]*"
LETTER = rf"(?:(?!{BLOCK})[^\W\d_])"
WORD = re.compile(rf"(?P<block>{BLOCK})|{LETTER}(?:['’]?{LETTER})*|\d")

# Short words that tell the languages apart. Italian and Portuguese are counted as Spanish is.
COMMON_WORDS = {
    "en": "the and you i my to of it is your we that for with on all are this be love",
    "es": "el y los las mi por con una para yo como pero del más sin amor quiero che di non per sono não eu você um",
    "fr": "le les je et des est pas une dans pour qui moi toi mon nous vous sur au ne elle c j l qu",
    "de": "der das und ich nicht ist ein eine wir mit mich dich mir dir auf zu den dem sie es wie mein im",
}
LANGUAGE_LETTERS = {"en": "", "es": "ñáíóúã¿¡", "fr": "èêàâîôûçœ", "de": "äöß"}
# Each match is the vowel of one syllable.
VOWELS = {
    "en": re.compile(
        r"""(?x)
        (?:(?<=[^aeiouylrw])l|(?<=[^aeiouyr'’])r)e(?=[sd]?$)               # table, acres
        | (?<=[cgsxz])e(?=s$) | (?<=[cs]h)e(?=s$) | (?<=[dt])e(?=d$)       # roses, wishes, waited
        | [aeiou]*[aeiouy](?=ing) | (?<![cgstxln])i(?=[ao]|e(?:t|nc))      # being, radio, quiet
        | (?<=^l)i(?=[ao]) | (?<![gq])u(?=a)                               # lion, usual
        | (?:(?<![aeiou])y(?![aiou])|[aeiouà-ü])[aeiouà-ü]*(?:y(?![aiou]|e[rt]))? | (?<=[^aeiou])y
        | (?<=[dst])n(?=['’]t)                                             # didn't
        """
    ),
    "es": re.compile(
        r"""(?x)
        (?:[iuü]|y(?![aeiouáéíóú]))*[aeoáéóàèòâêôãõ](?:[iu](?![aeoáéó])|y\b)?  # Weak vowels join a strong one.
        | (?<=[gq])u[ií] | [íúìù] | [iuü]+(?:y\b)? | y\b
        """
    ),
    "fr": re.compile(
        r"""(?x)
        ée? | [ïë] | (?<=[bcdfgptv][lr])(?:i|ou)(?=[aeéèo]) | [aoà](?=[éè])  # année, naïf, crier, poète
        | y?[aeiouàâèêîôûùüœæ]+(?:ée?)? | y(?![aeioué])
        """
    ),
    "de": re.compile(r"(?<=q)u(?:ie|ei|[aeiouä])|ie|[ae][iuy]|äu|aa|ee|oo|ou|(?<=t)io|[aeiouyäöüé]"),
}
OTHER_VOWELS = re.compile("[аеёиоуыэюяіїє]|[αεηιουωάέήίόύώ]+")
# An e that is written and not sung, unless it is the word's only vowel.
SILENT = {
    "en": re.compile(
        r"""(?x)
        (?<=[^aeiou])(?<![^aeiou]y)(?<![^aeiouylrw]l)(?<![^aeiouyr'’]r)(?<!^mayb)
          e(?=$|(?<![cgsxz]e)(?<![cs]he)s$|(?<![dt]e)d$)
        | (?<=[gq])ue(?=s?$)(?<!argue)
        | (?<=[aeiouy][^aeiouy])e(?=(?:ly|less|ness|ful|ments?|thing|times?|where|body|how|day|self|light)$)
        | (?<=^ev)e(?=ry|ning) | (?<=[^aeiouy])e(?=['’](?:s|re|ve|ll|d)$)
        """
    ),
    "fr": re.compile(r"(?<=[^aeiouyéè])e(?=s?$)|(?<=[gq])ue(?=s?$)|(?<=q)u(?=['’])"),
}
# The consonants with which a syllable may begin.
ONSET = re.compile(r"(?:sch|[cpstw]h|[bcfgp][lr]|[dt]r|qu|[^x'’])?$")


class CountedStanza(NamedTuple):
    stanza: Stanza
    lines: list[str]  # Those that have something to sing, without directions.
    counts: list[int]  # The syllables of each line.


def detect_language(text: str) -> str:
    """Whose rules count the text: "ja" if it has kana, and else "en", "es", "fr" or "de"."""
    if re.search(f"[{KANA}]", text):
        return "ja"
    words = re.findall(r"[^\W\d_]+", text := text.lower())

    def count_signs(language: str) -> int:
        common = set(COMMON_WORDS[language].split())
        return sum(word in common for word in words) + sum(map(text.count, LANGUAGE_LETTERS[language]))

    return max(COMMON_WORDS, key=count_signs)


def _find_vowels(word: str, language: str) -> list[tuple[int, int]]:
    """The span of each syllable's vowel, in a word in lower case."""
    language = language if language in VOWELS else "en"
    silent = {at for one in SILENT[language].finditer(word) for at in range(*one.span())} if language in SILENT else ()
    vowels = [one.span() for pattern in (VOWELS[language], OTHER_VOWELS) for one in pattern.finditer(word)]
    if not vowels and not word.isascii():  # In a script whose vowels are not listed, two letters count as one.
        return [(at + 1, at + 2) for at in range(0, len(word) - 1, 2)]
    return sorted(span for span in vowels if span[0] not in silent)


def split_syllables(line: str, language: str) -> list[str]:
    """The line in pieces that join up to it again. Spaces and punctuation stay with the syllable before them."""
    line, starts = unicodedata.normalize("NFC", line), []
    for found in WORD.finditer(line):
        word = "" if found["block"] else found[0].replace("İ", "I").lower()
        starts.append(found.start())
        for (_, end), (start, _) in pairwise(_find_vowels(word, language)):
            onset = ONSET.search(word, max(end, start - 3), start)
            starts.append(found.start() + (onset.start() if onset else start))
    return [line[start:stop] for start, stop in pairwise([0, *starts[1:], len(line)])] if starts else []


def count_syllables(text: str, language: str | None = None) -> int:
    """Estimate the number of syllables that are sung. `language` is from `detect_language`, for a part of a text."""
    text = BRACKETED.sub(" ", unicodedata.normalize("NFKC", text))
    language = language or detect_language(text)
    kanji = len(re.findall(f"[{HAN}]", text)) if language == "ja" else 0
    return len(split_syllables(text, language)) + round((MORAS_PER_KANJI - 1) * kanji)


def count_stanzas(lyrics: str) -> list[CountedStanza]:
    """The stanzas that have something to sing, with the syllables of their lines."""
    language, counted = detect_language(BRACKETED.sub(" ", lyrics)), []
    for stanza in stanzas(lyrics):
        lines = [" ".join(line.split()) for line in BRACKETED.sub(" ", stanza.words).splitlines()]
        if sung := [(line, count) for line in lines if (count := count_syllables(line, language))]:
            counted.append(CountedStanza(stanza, [line for line, _ in sung], [count for _, count in sung]))
    return counted


def pace_warnings(lyrics: str, seconds: float) -> list[str]:
    """A warning if the lyrics are too long to sing in `seconds`."""
    syllables = sum(sum(one.counts) for one in count_stanzas(lyrics))
    if syllables <= FASTEST_SYLLABLES_PER_SECOND * seconds:
        return []
    return [f"about {syllables} syllables cannot all be sung in {seconds:g} seconds"]
