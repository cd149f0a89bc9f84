"""Plain text: the whole file is one document."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onward.data.readers.impostors import check_is_text
from onward.data.readers.opening import check_has_no_gap, open_text
from onward.data.rows import BadRow, LongText, Reading, Row, folded
from onward.tables import SEPARATORS, Dialect, TableError, read_records, split_line

_BLOCK_CHARACTERS = 2**16
_START_CHARACTERS = 2**20
_BETWEEN_OBJECTS = re.compile(r"[\s\[\],\ufeff]*")
_FIRST_KEY = re.compile(r'\{\s*"([^"]*)"\s*:')
_COLUMN_NAME = re.compile(r"[\w.-]*")
_TABLE_ROWS = 20


def read_plain_text(path: Path, reading: Reading) -> Iterator[Row]:
    def blocks() -> Iterator[str]:
        with open_text(path) as file:
            while block := file.read(_BLOCK_CHARACTERS):
                check_has_no_gap(block, path)
                yield block

    check_is_text(path)
    with open_text(path) as file:
        start = file.read(_START_CHARACTERS)
    if _is_json_rows(start, reading):
        cause = "these are rows of JSON, but a file with this ending is read as plain text"
        remedy = "Give it the ending .jsonl. To learn the JSON itself, put it in the text field of such a file."
        raise BadRow(cause, remedy).at(path, "")
    separator = _table_separator(start[:_BLOCK_CHARACTERS], reading)
    if separator:
        cause = "this is the header of a table, but a file with this ending is read as plain text"
        ending = ".tsv" if separator == "\t" else ".csv"
        raise BadRow(cause, f"Give it the ending {ending}. If it is plain text, remove the line.").at(path, "line 1")
    if reading.named_fields:
        reading.remark("files read whole as plain text, on which the field keys have no effect", "")
    yield Row("", {"text": LongText(blocks)})


def _is_json_rows(start: str, reading: Reading) -> bool:
    """Nothing but objects: several of them, or one with a known field. Prose or code may start with an object."""
    decoder, index = json.JSONDecoder(), 0
    objects: list[dict[str, Any]] = []
    while True:
        gap = _BETWEEN_OBJECTS.match(start, index)
        index = gap.end() if gap else index
        first_key = _FIRST_KEY.match(start, index)
        if first_key is None:
            break
        try:
            value, index = decoder.raw_decode(start, index)
        except (ValueError, RecursionError):
            # A row that is broken, or that goes on past the start.
            if len(start) == _START_CHARACTERS and not objects:
                return bool(reading.known([first_key[1]]))
            break
        objects.append(value)
    if len(objects) > 1 and 2 * index > len(start):
        return True
    rest = start[index:]
    is_all = not rest or (len(start) == _START_CHARACTERS and rest.startswith("{"))
    return is_all and bool(objects) and (len(objects) > 1 or bool(reading.known(objects[0])))


def _table_separator(start: str, reading: Reading) -> str | None:
    """Spreadsheets and databases give their tables the ending .txt."""
    lines = start.lstrip("\n").split("\n")
    for separator in SEPARATORS:
        dialect = Dialect(separator)
        header = [folded(cell) for cell in split_line(lines[0], dialect)]
        known = reading.known(header)
        if not known or len(set(header) - {""}) < 2:
            continue
        if separator == "\t":
            return separator
        # A sentence has commas too, and a table between bars is honest Markdown.
        if lines[0].startswith("|") or (len(known) < 2 and not all(map(_COLUMN_NAME.fullmatch, header))):
            continue
        try:
            widths = [len(record.cells) for record in read_records(lines[1:_TABLE_ROWS], dialect) if record.cells]
        except TableError:
            continue
        if 2 * widths.count(len(header)) > len(widths):
            return separator
    return None
