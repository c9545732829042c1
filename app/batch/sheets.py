"""Rows that were kept in a spreadsheet: CSV files, and the values that sheets write in place of JSON's own."""

import csv
import difflib
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...common.checks import check_keys
from ...common.errors import RequestError, warn
from ...common.files import parse_json
from ...song.release import TAGS
from ...song.request import FIELDS, FILE_KEYS

SPECS = FIELDS | TAGS
ROW_KEYS = (*FILE_KEYS, *TAGS)
DELIMITERS = ",;\t|"
PADDING = " \t\xa0\ufeff"
TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
# Above this a float skips whole numbers, so a sheet has already rounded the value.
LARGEST_EXACT = 2**53


class Header(NamedTuple):
    delimiter: str
    columns: list[str]


class SheetRow(NamedTuple):
    line: int
    columns: list[str]
    cells: list[str] | csv.Error

    def parse(self) -> dict[str, str | None]:
        if isinstance(self.cells, csv.Error):
            raise RequestError(f"the row is not valid CSV ({self.cells}); look for a quotation mark that is not closed")
        if any("\udcff" in cell for cell in self.cells):
            raise RequestError('the row is not UTF-8; save the sheet as "CSV UTF-8"')
        values: dict[str, str | None] = {}
        for index, cell in enumerate(self.cells):
            if index < len(self.columns) and self.columns[index]:
                values[self.columns[index]] = cell or None
            elif cell and index > 0:  # A first column without a name is pandas' index.
                raise RequestError(
                    f"cell {index + 1} has no column; put text that has the separator in quotation marks"
                )
        # An empty cell is a key that was left out. Empty lyrics ask for an instrumental, as null does in JSON.
        given = {name: value for name, value in values.items() if value is not None or name == "lyrics"}
        return {name: value for name, value in given.items() if name in ROW_KEYS}


def parse_header(line: str, where: object) -> Header | None:
    """The columns, if this line is a sheet's header: one that names a style column among others."""
    for delimiter in DELIMITERS:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        columns = [re.sub(r"[ -]+", "_", cell.strip(PADDING).lower()) for cell in cells]
        if len(columns) > 1 and {"style", "tags"} & set(columns):
            named = [column for column in columns if column]
            # A sheet often has columns of notes. One that resembles a key, though, is more likely a typing error.
            notes = [name for name in named if not difflib.get_close_matches(name, ROW_KEYS, cutoff=0.7)]
            named = [name for name in named if name not in notes]
            check_keys(f"the header of {where}", named, ROW_KEYS)
            if notes:
                warn(f"These columns of {where} are no part of a request, and are not used: {notes!s:.200}.")
            if twice := [column for column in named if named.count(column) > 1]:
                raise RequestError(f"{where} has the column {twice[0]!r} twice")
            return Header(delimiter, columns)
    return None


def read_sheet_rows(lines: Iterable[str], header: Header, first_line: int) -> Iterator[SheetRow]:
    """The rows of the lines after the header. A cell in quotation marks may have several lines."""
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    while True:
        line = first_line + reader.line_num
        try:
            cells = [cell.strip(PADDING) for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            yield SheetRow(line, header.columns, error)
        else:
            if any(cells):
                yield SheetRow(line, header.columns, cells)


def _parse_number(name: str, text: str) -> object:
    """The number in `text`; or `text` itself, for the request's own check to read or refuse."""
    if re.fullmatch(r"[+-]?[0-9]{1,3}[.,][0-9]{3}", text) and (SPECS[name].kind is int or "," in text):
        raise RequestError(f"{name} is ambiguous: {text} may have thousands or decimals; write it without separators")
    if whole := re.fullmatch(r"([+-]?[0-9]{1,30})(?:[.,]0*)?", text):
        return int(whole[1])
    if re.fullmatch(r"[+-]?[0-9]{0,30}[.,][0-9]{1,30}", text):
        return float(text.replace(",", "."))
    if re.fullmatch(r"(?i)[0-9][.,]?[0-9]*e[+-]?[0-9]+", text):
        if SPECS[name].kind is float:
            return float(text.replace(",", "."))
        raise RequestError(f"{name} was rounded to {text:.30} by a spreadsheet; format its column as text")
    return text


def convert_value(name: str, value: object) -> object:
    kind = SPECS[name].kind if name in SPECS else str
    if isinstance(value, float) and math.isnan(value):
        return None
    if value == "" and name not in ("style", "tags", "lyrics"):
        return None
    if isinstance(value, float) and value.is_integer() and kind is not float:
        if abs(value) > LARGEST_EXACT:
            raise RequestError(f"{name} was rounded to {value:g} by a spreadsheet; format its column as text")
        value = int(value)
    if kind is str and type(value) is int and name in ("id", "title", "artist", "album"):
        return str(value)
    if kind is bool and isinstance(value, str | int):
        return TRUTH.get(str(value).strip().lower(), value)
    if kind in (int, float) and isinstance(value, str):
        return _parse_number(name, unicodedata.normalize("NFKC", value).strip())
    if kind is dict and isinstance(value, str):
        return parse_json(value, name)
    return value


def with_json_types(values: object) -> object:
    """A row with each value in its field's type: 96 for 96.0, 7 for "7", "2" for the id 2, null for an empty cell."""
    if not isinstance(values, dict):
        return values
    return {key: convert_value(key.strip().lower(), value) for key, value in values.items()}
