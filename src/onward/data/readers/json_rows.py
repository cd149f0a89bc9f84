"""JSON and JSON Lines. Files of either ending hold either form, so one reader serves both.

The standard library parses each row, and this module only moves a window over the file. ijson would do that too, but it
refuses NaN, changes lone surrogates without a word, and knows no line numbers.
"""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from onward.data.readers.impostors import check_is_text
from onward.data.readers.opening import open_text
from onward.data.rows import MAX_NESTING, MAX_ROW_CHARACTERS, BadRow, Reading, Row, check_limits, too_deep, too_large

_BLOCK_CHARACTERS = 2**20
_NOT_SPACE = re.compile(r"[^ \t\n\ufeff]")  # files joined with `cat` keep their byte-order marks
_PYTHON_DICT = re.compile(r"\{\s*'")
_DECODER = json.JSONDecoder()
_WRAPPERS = ("data", "rows", "records", "examples", "instances", "items", "samples", "dataset", "train")
_TURN_KEYS = {"role", "from", "content", "value"}
_ONE_ROW_A_LINE = 'Save one row a line, as pandas does with to_json(orient="records", lines=True).'


def read_json(path: Path, reading: Reading) -> Iterator[Row]:
    check_is_text(path)
    with open_text(path) as file:
        cursor = _Cursor(file)
        try:
            for number in itertools.count():
                first = cursor.peek()
                if not first:
                    return
                if first == "[":
                    yield from _array(cursor)
                    continue
                row = Row(f"line {cursor.line}", cursor.take_object())
                if number == 0 and not cursor.peek() and (problem := _as_whole_table(row.fields, reading)):
                    raise problem.at(path, "")
                yield row
        except BadRow as problem:
            raise problem.at(path, cursor.position()) from None


def _as_whole_table(fields: Mapping[str, Any], reading: Reading) -> BadRow | None:
    """What is wrong with a file's only object, if that holds all the rows and is not itself one."""
    for name in _WRAPPERS:
        rows = fields.get(name)
        if not isinstance(rows, list) or not rows or name in reading.named_fields:
            continue
        if "columns" in fields or "schema" in fields:
            return BadRow('the file is one object in pandas\' "split" or "table" orient, not rows', _ONE_ROW_A_LINE)
        if isinstance(rows[0], dict) and reading.known(rows[0].keys() - _TURN_KEYS) and "role" not in rows[0]:
            return BadRow("the file is one object around its rows", f"To use those in {name!r}, save that list alone.")
    values = list(fields.values())
    if values and all(isinstance(value, dict) and value and value.keys() == values[0].keys() for value in values):
        inner = values[0].keys()
        if all(map(str.isdigit, fields)) or (not reading.known(fields) and reading.known(inner - _TURN_KEYS)):
            return BadRow("the file is one object of rows by their index, not a list of rows", _ONE_ROW_A_LINE)
        if all(map(str.isdigit, inner)) or (len(values) > 1 and not (inner & _TURN_KEYS or reading.known(inner))):
            return BadRow("the file is one object of columns, not a list of rows", _ONE_ROW_A_LINE)
    if values and all(isinstance(value, list) and len(value) == len(values[0]) > 1 for value in values):
        # One row may be all lists too, but of token ids or of turns.
        firsts = [fields[name][0] for name in fields if reading.known([name])]
        if any(isinstance(first, str | list) for first in firsts):
            return BadRow("the file is one object of columns, not a list of rows", _ONE_ROW_A_LINE)
    return None


def _array(cursor: "_Cursor") -> Iterator[Row]:
    cursor.advance(1)
    cursor.item = 0
    while (following := cursor.peek()) != "]":
        if not following:
            raise BadRow("the file ends before its list does", "It may have been cut short: copy or export it again.")
        cursor.item += 1
        yield Row(cursor.position(), cursor.take_object())
        if cursor.peek() == ",":
            cursor.advance(1)
        elif cursor.peek() not in ("]", ""):
            raise BadRow("this is not valid JSON: a comma is missing after the row")
    cursor.advance(1)
    cursor.item = 0


class _Cursor:
    """A place in a file of which only a window is in memory."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._index = 0
        self.buffer = file.read(_BLOCK_CHARACTERS)
        self.line = 1
        self.item = 0  # within a list, which may be all on one line

    def position(self) -> str:
        return f"line {self.line} (row {self.item})" if self.item else f"line {self.line}"

    def advance(self, count: int) -> None:
        self.line += self.buffer.count("\n", self._index, self._index + count)
        self._index += count

    def peek(self) -> str:
        """Move to the next character that is not white space, and return it; nothing at the end of the file."""
        while not (found := _NOT_SPACE.search(self.buffer, self._index)):
            self.advance(len(self.buffer) - self._index)
            if not self._read_more():
                return ""
        self.advance(found.start() - self._index)
        return found[0]

    def take_object(self) -> dict[str, Any]:
        value, end = self._decode()
        if end - self._index > MAX_ROW_CHARACTERS:
            raise self._too_large()
        if self.buffer.count("{", self._index, end) + self.buffer.count("[", self._index, end) > MAX_NESTING:
            check_limits(value)
        if not isinstance(value, dict):
            remedy = 'Give each row named fields, as in {"text": "..."}; in pandas, with to_json(orient="records").'
            raise BadRow("the row is not a JSON object", remedy)
        self.advance(end - self._index)
        return value

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                return _DECODER.raw_decode(self.buffer, self._index)
            except RecursionError:
                raise too_deep() from None
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so a fault with a line's end after it is not the window's doing.
                if self.buffer.find("\n", error.pos) >= 0:
                    raise self._explain(error) from None
                if len(self.buffer) - self._index > MAX_ROW_CHARACTERS:
                    raise self._too_large() from None
                if not self._read_more():
                    raise self._explain(error) from None
            except ValueError:
                raise BadRow("the row holds a number with too many digits") from None

    def _too_large(self) -> BadRow:
        problem = too_large()
        if self.line == 1 and not self.item:
            return BadRow(problem.cause, f"If the whole table is this one object: {_ONE_ROW_A_LINE}")
        return problem

    def _read_more(self) -> bool:
        more = self._file.read(max(_BLOCK_CHARACTERS, len(self.buffer) - self._index))
        if more:
            self.buffer, self._index = self.buffer[self._index :] + more, 0
        return bool(more)

    def _explain(self, error: json.JSONDecodeError) -> BadRow:
        if _PYTHON_DICT.match(self.buffer, self._index):
            return BadRow(
                "this is not valid JSON but a Python dict, with single quotes",
                "Write the rows with json.dumps, not with str or print.",
            )
        line = self.line + self.buffer.count("\n", self._index, error.pos)
        where = f"column {error.colno}" if line == self.line else f"line {line}"
        return BadRow(f"this is not valid JSON ({error.msg.removesuffix(' at')} at {where})")
