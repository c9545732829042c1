"""Reads a batch file a row at a time: JSON lines, one JSON array, or CSV."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from ...common.errors import RequestError
from ...common.files import MAX_TEXT_BYTES, parse_json
from .sheets import SheetRow, header_of, sheet_rows

CHUNK_CHARACTERS = 2**16
MAX_ROW_CHARACTERS = MAX_TEXT_BYTES
BLANK = " \t\n\f\v\ufeff\xa0"  # Joined files have byte-order marks in the middle.
SHEET_SUFFIXES = (".csv", ".tsv")
WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")
# A sheet may have a title and notes above its header.
LINES_BEFORE_HEADER = 20
# Bytes that are not text become a lone surrogate, so that they spoil only their own row.
codecs.register_error("yue2-mark", lambda error: ("\udcff", error.end if isinstance(error, UnicodeDecodeError) else 0))


class JsonRow(NamedTuple):
    line: int
    text: str

    def parse(self) -> object:
        if len(self.text) > MAX_ROW_CHARACTERS:
            raise RequestError(f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters")
        try:
            self.text.encode()
        except UnicodeEncodeError:
            raise RequestError(
                "the row is not UTF-8; it may be in GBK, Shift-JIS or Windows-1252, or cut off"
            ) from None
        return parse_json(self.text.strip(BLANK), "the row")


Row = JsonRow | SheetRow


def _chunks(path: Path) -> Iterator[str]:
    with path.open("rb") as file, io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "yue2-mark") as text:
        yield from iter(partial(text.read, CHUNK_CHARACTERS), "")


def _lines(chunks: Iterator[str]) -> Iterator[str]:
    """Each line with its newline. Of a line that is over the limit, only enough is kept to show that."""
    text = ""
    for chunk in chunks:
        *whole, text = (text + chunk).split("\n")
        text = text[: MAX_ROW_CHARACTERS + 1]
        yield from (f"{line}\n" for line in whole)
    yield text


def _json_lines(lines: Iterator[str], first: int) -> Iterator[JsonRow]:
    return (JsonRow(number, line.removesuffix("\n")) for number, line in enumerate(lines, first) if line.strip(BLANK))


def _elements(chunks: Iterator[str], line: int) -> Iterator[JsonRow]:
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
                    yield JsonRow(first, "".join(kept))
                kept = []
                if character == "]":
                    yield from _json_lines(_lines(chain([chunk[index + 1 :]], chunks)), line)
                    return
                continue
            else:
                quoted, depth = character == '"', max(0, depth + (character in "[{") - (character in "]}"))
            if (kept or character not in BLANK) and len(kept) <= MAX_ROW_CHARACTERS:
                first = first if kept else line
                kept.append(character)
    if kept:
        yield JsonRow(first, "".join(kept))
    if depth == 0 and not quoted:
        yield JsonRow(line, "[")  # The array was cut off between rows; this reports it as bad JSON.


def _rows_of_lines(path: Path, lines: Iterator[str], first: int) -> Iterator[Row]:
    """A sheet's rows if a header comes before any JSON object, and JSON lines otherwise."""
    opening = []
    for line in islice(lines, LINES_BEFORE_HEADER):
        opening.append(line)
        if line.lstrip(BLANK).startswith("{"):
            break
        if header := header_of(line[:1000].rstrip("\n"), path):
            return sheet_rows(lines, header, first + len(opening))
    if path.suffix.lower() in SHEET_SUFFIXES and not opening[0].lstrip(BLANK).startswith("{"):
        raise RequestError(f"{path} has no header; its first row must name the columns, such as id,style,lyrics")
    return _json_lines(chain(opening, lines), first)


def read_rows(path: Path) -> Iterator[Row]:
    """The file's rows, each with the line on which it starts. A bad row raises only when it is parsed."""
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        raise RequestError(f'{path} is a workbook; save its sheet as "CSV UTF-8"')
    chunks, line = _chunks(path), 1
    for chunk in chunks:
        if not (rest := chunk.lstrip(BLANK)):
            line += chunk.count("\n")
            continue
        blank = chunk[: len(chunk) - len(rest)]
        line += blank.count("\n")
        if rest.startswith("["):
            yield from _elements(chain([rest[1:]], chunks), line)
        elif re.match(r"{[ \t]*\n", rest):
            raise RequestError(f"{path} spreads a request over several lines; put each on one line, or all in [ and ]")
        else:
            # A header may begin with a tab, above a column without a name.
            yield from _rows_of_lines(path, _lines(chain([blank.rpartition("\n")[2] + rest], chunks)), line)
