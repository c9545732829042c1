"""Reads the words of ABC, MusicXML and MIDI files as syllables, and ties them to the melody that was chosen."""

import codecs
import html
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from xml.etree.ElementTree import Element

from ...common.extras import require
from ...lyrics.syllables import count_syllables
from ..music import QUARTER, WHOLE, Music, Syllable
from ..words import LINE_HINT, break_lines, join_words

VERSE_NUMBER = re.compile(r"^\s*[0-9]{1,2}[.)]\s*(?=\D|$)")
ABC_ACCENTS = dict(zip("`'^~\"cvu", "\u0300\u0301\u0302\u0303\u0308\u0327\u030c\u0306", strict=True))
ABC_LIGATURES = {"ss": "ß", "ae": "æ", "AE": "Æ", "oe": "œ", "OE": "Œ", "aa": "å", "AA": "Å", "/o": "ø", "/O": "Ø"}
ABC_ESCAPE = re.compile(rf"\\(?:u([0-9a-fA-F]{{4}})|({'|'.join(ABC_LIGATURES)})|([`'^~\"cvu])([A-Za-z]))")
ABC_SYLLABLE = re.compile(r"[_*|-]|((?:\\-|[^\s_*|-])+)(_*)(-?)")
# What karaoke files were written in before UTF-8. A choice among all encodings goes wrong on a text so short.
OLD_ENCODINGS = ["cp1252", "cp932", "gb18030", "big5", "cp949", "cp1251"]
LEAST_LOOSE_EVENTS = 4  # Fewer texts that lie on no notes are credits.


def clean_text(text: str) -> str:
    """Without control characters, and without square brackets, which would make a tag of it."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff]|\[[^\[\]]*\]|[\[\]]", "", text)


def decode_abc(text: str) -> str:
    """ABC's spellings of accented letters."""

    def decode(found: re.Match[str]) -> str:
        code, ligature, accent, letter = found.groups()
        return chr(int(code, 16)) if code else ABC_LIGATURES[ligature] if ligature else letter + ABC_ACCENTS[accent]

    return unicodedata.normalize("NFC", html.unescape(ABC_ESCAPE.sub(decode, text)))


def split_abc_words(line: str) -> list[str]:
    """A w: line as a text for each note. A note without a syllable has "", and "|" stands for a barline."""
    texts: list[str] = []
    for token in ABC_SYLLABLE.finditer(VERSE_NUMBER.sub("", clean_text(decode_abc(line))).lstrip("~")):
        if word := token[1]:
            texts += [word.replace("~", " ").replace("\\-", "-") + ("" if token[3] else " "), *[""] * len(token[2])]
        else:
            texts.append("|" if token[0] == "|" else "")
    last = next((index for index in reversed(range(len(texts))) if texts[index] not in ("", "|")), None)
    if last is not None and texts[last].endswith(" "):
        texts[last] += LINE_HINT
    return texts


def read_xml_words(note: Element) -> dict[int, str]:
    """A MusicXML note's syllables, by the number of their line."""
    words: dict[int, str] = {}
    for index, lyric in enumerate(note.findall("lyric"), 1):
        text = " ".join(clean_text(" ".join(one.text or "" for one in lyric.findall("text"))).split())
        text, kinds = VERSE_NUMBER.sub("", text).strip("_"), [one.text for one in lyric.findall("syllabic")]
        ending = "" if text.endswith("-") or kinds[-1:] in (["begin"], ["middle"]) else " "
        ending = "\n" if lyric.find("end-line") is not None else ending
        ending = "\n\n" if lyric.find("end-paragraph") is not None else ending
        if text := text.strip("- "):
            number = re.search(r"[0-9]{1,3}$", lyric.get("number", ""))
            words.setdefault(int(number[0]) if number else index, text + ending)
    return words


def _decode_events(texts: Sequence[str], losses: list[str]) -> list[str]:
    """mido takes the bytes as Latin-1. A character's bytes may lie in two events."""
    events = [text.encode("latin-1").replace(b"\0", b"") for text in texts]
    data, encoding = b"".join(events), "utf-8"
    if data.decode(errors="replace").encode() != data:
        best = require("charset_normalizer", "score").from_bytes(data, cp_isolation=OLD_ENCODINGS).best()
        encoding = best.encoding if best else OLD_ENCODINGS[0]
        losses.append(f"the words are not in UTF-8, and are read as {encoding}")
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    return [decoder.decode(event) for event in events]


def read_midi_words(events: Sequence[tuple[int, str]], losses: list[str]) -> list[tuple[int, str]]:
    """The syllables of a track's lyric events, or of a karaoke file's text events, with their times."""
    events = [(time, text) for time, text in events if not text.startswith(("@", "%", "{"))]
    texts = [text.replace("\r\n", "\r") for text in _decode_events([text for _, text in events], losses)]
    # By the standard, a carriage return ends a line and a line feed a stanza. Many files use just one of them.
    feed = "\n\n" if any("\r" in text for text in texts) else "\n"
    signs = str.maketrans({"\r": "\n", "\n": feed, "/": "\n", "\\": "\n\n", "<": "\n\n", "^": " ", ">": "", "_": ""})
    texts = [clean_text(text.translate(signs)) for text in texts]
    # Notation programs write no spaces, and mark the syllables that go on with a hyphen.
    has_spaces = any(text != text.strip(" ") for text in texts) or not any(text.endswith("-") for text in texts)
    has_spaces &= any(" " in text or "\n" in text for text in texts)
    syllables: list[tuple[int, str]] = []
    for (time, _), text in zip(events, texts, strict=True):
        word = text.lstrip()
        if syllables:
            syllables[-1] = syllables[-1][0], syllables[-1][1] + text[: len(text) - len(word)]
        if word.rstrip(" ").endswith("-"):
            word = word.rstrip("- ")
        elif not has_spaces:
            word += " "
        if word.strip():
            syllables.append((time, word))
    return syllables


def _find_nearest(starts: Sequence[int], time: int) -> int:
    index = bisect_left(starts, time)
    return min(starts[max(index - 1, 0) : index + 1], key=lambda start: abs(start - time))


def attach_words(music: Music, verses: Sequence[Sequence[tuple[int, str]]], loose_lyrics: str, are_own: bool) -> Music:
    """Put each syllable under the sung note nearest to its tick.

    Words that are not the melody's own in the file, and do not follow its notes either, are kept loose.
    """
    starts, first = [note.start for note in music.vocal], verses[0] if verses else ()
    on_notes = sum(abs(_find_nearest(starts, time) - time) <= QUARTER // 2 for time, _ in first) if starts else 0
    # Some files have one event for a whole line.
    least = max(1, 0.7 * len(first), count_syllables(join_words(text for _, text in first)) / 3)
    if not (are_own and starts) and on_notes < least:
        if len({time for time, _ in first}) >= LEAST_LOOSE_EVENTS or on_notes > 1:
            texts = ["".join(text for _, text in verse).replace(LINE_HINT, "\n") for verse in verses]
            loose_lyrics = join_words(f"{text}\n\n" for text in (*texts, loose_lyrics))
        return replace(music, loose_lyrics=loose_lyrics)
    placed = []
    for verse in verses:
        by_note: dict[int, str] = {}
        for time, text in verse:
            if time >= starts[0] - WHOLE:  # What comes long before the first note is a title.
                start = _find_nearest(starts, time)
                by_note[start] = by_note.get(start, "") + text
        placed.append(break_lines(music, [Syllable(*one) for one in sorted(by_note.items())]))
    return replace(music, verses=tuple(placed), loose_lyrics=loose_lyrics)
