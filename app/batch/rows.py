"""Reads a batch file a row at a time: JSON lines, or one JSON array."""

import codecs
import io
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from ...common.files import MAX_TEXT_BYTES, encoding_of, parse_json

CHUNK_BYTES = 2**16
MAX_ROW_CHARACTERS = MAX_TEXT_BYTES
BLANK = " \t\n\f\v\ufeff\xa0"  # Joined files have byte-order marks in the middle.


class Row(NamedTuple):
    line: int
    text: str

    def parse(self) -> Any:
        if len(self.text) > MAX_ROW_CHARACTERS:
            raise ValueError(f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters")
        try:
            self.text.encode()
        except UnicodeEncodeError:
            raise ValueError("the row is not UTF-8; it may be in GBK, Shift-JIS or Windows-1252, or cut off") from None
        return parse_json(self.text.strip(BLANK), "the row")


def _chunks(path: Path) -> Iterator[str]:
    """Bad bytes become lone surrogates, so that they spoil only their own row."""
    with path.open("rb") as file:
        data = file.read(CHUNK_BYTES)
        encoding = encoding_of(data)
        if encoding == "utf-8-sig" and b"\0" in data[:4]:
            raise ValueError(f"{path} is binary, or UTF-16 without a byte-order mark; save it as UTF-8")
        errors = "surrogateescape" if encoding == "utf-8-sig" else "surrogatepass"
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(errors), translate=True)
        try:
            while data:
                yield decoder.decode(data)
                data = file.read(CHUNK_BYTES)
            yield decoder.decode(b"", final=True)
        except UnicodeDecodeError:
            if data:
                raise ValueError(f"{path} is damaged {encoding.upper()}; save it as UTF-8") from None
            yield "\udcff"


def _lines(chunks: Iterator[str], line: int) -> Iterator[Row]:
    text = ""
    for chunk in chain(chunks, ["\n"]):
        *whole, text = (text + chunk).split("\n")
        text = text[: MAX_ROW_CHARACTERS + 1]
        for number, one in enumerate(whole, line):
            if one.strip(BLANK):
                yield Row(number, one)
        line += len(whole)


def _elements(chunks: Iterator[str], line: int) -> Iterator[Row]:
    """Cuts an array, after its "[", at its own commas. A JSON parser would give up at the first bad element."""
    kept: list[str] = []
    first, depth, quoted, escaped = line, 0, False, False
    for chunk in chunks:
        for index, character in enumerate(chunk):
            if character == "\n":  # No JSON string goes past the end of a line.
                line, quoted, escaped = line + 1, False, False
            elif quoted:
                quoted, escaped = escaped or character != '"', not escaped and character == "\\"
            elif character in ",]" and depth == 0:
                if kept:
                    yield Row(first, "".join(kept))
                kept = []
                if character == "]":
                    yield from _lines(chain([chunk[index + 1 :]], chunks), line)
                    return
                continue
            else:
                quoted, depth = character == '"', max(0, depth + (character in "[{") - (character in "]}"))
            if (kept or character not in BLANK) and len(kept) <= MAX_ROW_CHARACTERS:
                first = first if kept else line
                kept.append(character)
    if kept:
        yield Row(first, "".join(kept))
    if depth == 0 and not quoted:
        yield Row(line, "[")  # The array was cut off between rows; this reports it as bad JSON.


def read_rows(path: Path) -> Iterator[Row]:
    chunks, line = _chunks(path), 1
    for chunk in chunks:
        rest = chunk.lstrip(BLANK)
        line += chunk[: len(chunk) - len(rest)].count("\n")
        if rest.startswith("["):
            yield from _elements(chain([rest[1:]], chunks), line)
        elif re.match(r"{[ \t]*\n", rest):
            raise ValueError(f"{path} spreads a request over several lines; put each on one line, or all in [ and ]")
        elif rest:
            yield from _lines(chain([rest], chunks), line)
