"""Reads a batch file a row at a time: JSON lines, one JSON array, or CSV."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from ...common.errors import RequestError
from ...common.files import MAX_TEXT_BYTES, parse_json
from .sheets import SheetRow, parse_header, read_sheet_rows

MAX_ROW_CHARACTERS = MAX_TEXT_BYTES
# An array is read whole, where lines are read as they are needed.
MAX_ARRAY_CHARACTERS = 2**28
ELEMENT = re.compile(r"[^\s,]")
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


def _read_lines(text: io.TextIOBase) -> Iterator[str]:
    """Each line with its newline. Of a line that is over the limit, only enough is kept to show that."""
    while line := text.readline(MAX_ROW_CHARACTERS + 1):
        yield line
        while line and not line.endswith("\n"):
            line = text.readline(MAX_ROW_CHARACTERS)


def _split_array(path: Path, text: str) -> Iterator[JsonRow]:
    """The elements of an array. They are parsed again one by one, so that a key given twice fails only its row."""
    if len(text) > MAX_ARRAY_CHARACTERS:
        raise RequestError(f"{path} is an array of more than {MAX_ARRAY_CHARACTERS:,} characters; use JSON lines")
    try:
        count = len(json.loads(text))
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{path} is not valid JSON: {error}") from None
    line, start, end = 1, 0, text.index("[") + 1
    for _ in range(count):
        previous, start = start, next(ELEMENT.finditer(text, end)).start()
        line, end = line + text.count("\n", previous, start), json.JSONDecoder().raw_decode(text, start)[1]
        yield JsonRow(line, text[start:end])


def _read_line_rows(path: Path, lines: Iterator[str], first: int) -> Iterator[Row]:
    """A sheet's rows if a header comes before any JSON object, and JSON lines otherwise."""
    opening = []
    for line in islice(lines, LINES_BEFORE_HEADER):
        opening.append(line)
        if line.lstrip(BLANK).startswith("{"):
            break
        if header := parse_header(line[:1000].rstrip("\n"), path):
            return read_sheet_rows(lines, header, first + len(opening))
    if path.suffix.lower() in SHEET_SUFFIXES and not opening[0].lstrip(BLANK).startswith("{"):
        raise RequestError(f"{path} has no header; its first row must name the columns, such as id,style,lyrics")
    numbered = enumerate(chain(opening, lines), first)
    return (JsonRow(number, line.removesuffix("\n")) for number, line in numbered if line.strip(BLANK))


def read_rows(path: Path) -> Iterator[Row]:
    """The file's rows, each with the line on which it starts. A bad row raises only when it is parsed."""
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        raise RequestError(f'{path} is a workbook; save its sheet as "CSV UTF-8"')
    with path.open("rb") as file, io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "yue2-mark") as text:
        lines = _read_lines(text)
        number, first = next(((number, line) for number, line in enumerate(lines, 1) if line.strip(BLANK)), (1, ""))
        if first.lstrip(BLANK).startswith("["):
            array = "\n" * (number - 1) + first.lstrip(BLANK) + text.read(MAX_ARRAY_CHARACTERS)
            yield from _split_array(path, array)
        elif first.strip(BLANK) == "{":
            raise RequestError(f"{path} spreads a request over several lines; put each on one line, or all in [ and ]")
        elif first:
            yield from _read_line_rows(path, chain([first], lines), number)
