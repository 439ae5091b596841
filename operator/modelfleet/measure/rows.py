"""Reads rows of named fields from JSON Lines or CSV, as people and spreadsheets save them."""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from modelfleet.measure.errors import MeasureError

MAX_FILE_BYTES = 64 * 2**20
_HEADER_ROWS = 20
_BETWEEN_RECORDS = re.compile(r"(?:[\s,\ufeff]+|(?:#|//)[^\n]*)*")
_FENCED = re.compile(r"(\s*)```\w*(\n.*)\n```\s*", re.DOTALL)
# Numbers stay as they were written: 1.50 is an answer, not a quantity.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)

FieldOf = Callable[[str], str | None]
"""Returns the field that a column stands for, if any, given its name in lower case with no separators."""


@dataclass(frozen=True)
class Row:
    place: str
    """Where the row is in its file, such as `line 7`."""
    fields: dict[str, Any]
    """The row's values by field, without empty cells and unknown columns."""


def read_text(path: Path) -> str:
    """Read a UTF-8 or UTF-16 file. An error's message is worded to follow the file's name."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise MeasureError(f"cannot be read: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise MeasureError(f"is over the limit of {MAX_FILE_BYTES >> 20} MiB. Split it.")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")):
        raise MeasureError("is a workbook or an archive, not text. Save it as CSV UTF-8 or JSON Lines.")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise MeasureError(
            f"line {line} is not UTF-8. Save the file as UTF-8 (CSV UTF-8 in Excel)."
        ) from None
    if "\0" in text:
        raise MeasureError("holds zero bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def parse_rows(text: str, field_of: FieldOf, needed: tuple[str, ...]) -> list[Row]:
    """Parse JSON or a table. A table's header is its first row that names all the `needed` fields."""
    if fenced := _FENCED.fullmatch(text):
        text = fenced[1] + fenced[2]  # The lines keep their numbers.
    if not text.strip():
        raise MeasureError("is empty")
    if re.match(r"\{|\[\s*[]{]", text[_skip(text, 0) :]):
        return list(_json_rows(text, field_of))
    header = _find_header(text, field_of, needed)
    if header is None:
        if re.search(r'^\s*\{\s*"', text, re.MULTILINE):
            return list(_json_rows(text, field_of))
        raise MeasureError(
            f"has no header row with the columns {' and '.join(needed)}. Its first line is "
            f"{text.strip().splitlines()[0][:80]!r}."
        )
    return list(_table_rows(text, *header, field_of))


def _skip(text: str, position: int) -> int:
    match = _BETWEEN_RECORDS.match(text, position)
    return match.end() if match else position


def _json_rows(text: str, field_of: FieldOf) -> Iterator[Row]:
    position, line = 0, 1
    while (start := _skip(text, position)) < len(text):
        line += text.count("\n", position, start)
        try:
            value, position = _JSON.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise MeasureError(f"line {line} is not JSON: {error}. Write one object a line.") from None
        except RecursionError:
            raise MeasureError(f"line {line} is nested too deeply") from None
        records = enumerate(value, 1) if isinstance(value, list) else [(0, value)]
        for number, record in records:
            place = f"item {number}" if number else f"line {line}"
            if not isinstance(record, dict):
                raise MeasureError(f"{place} is not a JSON object. Write one object a line.")
            if record:
                yield _row(place, record.items(), field_of)
        line += text.count("\n", start, position)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _row(place: str, cells: Iterable[tuple[str, Any]], field_of: FieldOf) -> Row:
    fields: dict[str, Any] = {}
    names: dict[str, str] = {}
    for name, value in cells:
        field = field_of(_plain(name))
        if field is None or value is None or (isinstance(value, str) and not value.strip()):
            continue
        if field in fields:
            raise MeasureError(f"{place}: {names[field]!r} and {name!r} both give the {field}. Remove one.")
        fields[field], names[field] = value, name
    return Row(place, fields)


def _cells(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(MAX_FILE_BYTES)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise MeasureError(
            f'line {line} has a stray or unclosed quote ({error}). Inside a quoted cell, write " as "".'
        ) from None


def _find_header(text: str, field_of: FieldOf, needed: tuple[str, ...]) -> tuple[int, str] | None:
    """Return the header's line number and the delimiter, or None if there is no header."""
    lines = ((number, line) for number, line in enumerate(io.StringIO(text), 1) if line.strip(",;\t| \n"))
    for number, line in islice(lines, _HEADER_ROWS):
        for delimiter in sorted(",;\t|", key=line.count, reverse=True):
            if set(needed) <= {field_of(_plain(name)) for name in line.split(delimiter)}:
                return number, delimiter
    return None


def _table_rows(text: str, header_line: int, delimiter: str, field_of: FieldOf) -> Iterator[Row]:
    # Titles become blank lines, which keeps the line numbers and drops any quotes that they hold.
    body = "\n" * (header_line - 1) + text.split("\n", header_line - 1)[-1]
    rows = _cells(body, delimiter)
    _, header = next(rows)
    width = max(index for index, name in enumerate(header, 1) if name.strip())
    for line, cells in rows:
        if any(map(str.strip, cells[width:])):
            raise MeasureError(
                f"line {line} has more cells than the header's {width}. Put a cell that holds "
                f"{delimiter!r} in double quotes."
            )
        if cells != header:  # Joined files repeat it.
            yield _row(f"line {line}", zip(header, map(str.strip, cells), strict=False), field_of)
