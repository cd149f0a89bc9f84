"""The search for a table's header, which also tells its separator."""

import contextlib
import io
import itertools
import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

from onward.data.rows import MAX_ROW_CHARACTERS, BadRow, Reading, folded
from onward.tables import SEPARATORS, Dialect, TableError, TableRecord, detect_separator, read_records

_SAMPLE_ROWS = 50
_DETECTOR_CHARACTERS = 2**15
_LONGEST_NAME = 200
_NUMBER = re.compile(r"\s*[-+]?\d+([.,]\d+)?\s*")


@dataclass(frozen=True)
class TableHeader:
    dialect: Dialect
    names: list[str]  # of the columns; empty for one that has none
    line: int = 0  # of the header, or 0 where the columns are only numbered
    cells: list[str] = field(default_factory=list)  # as they are written
    titles: list[list[str]] = field(default_factory=list)
    text: str = ""

    @cached_property
    def _name_of(self) -> dict[str, str]:
        return {folded(cell): name for cell, name in zip(self.cells, self.names, strict=False) if cell.strip()}

    def repeated_in(self, cells: list[str], reading: Reading) -> list[str] | None:
        """The names of the columns from here on, if the row is the header again, in any letter case or order."""
        if not self.cells:
            # Numbered columns have no header to compare with, so only field names tell one.
            is_header = len(cells[0]) < _LONGEST_NAME and len(reading.known(cells)) == len(cells) > 1
            return self.names if is_header else None
        if not any(len(cell) < _LONGEST_NAME and folded(cell) in self._name_of for cell in cells):
            return None
        found = [folded(cell) for cell in cells]
        if sorted(filter(None, found)) == sorted(self._name_of):
            return [self._name_of.get(cell, "") for cell in found]
        # A word list or a class may well be a field's name, but hardly in the column of that name.
        in_place = sum(bool(cell) and cell == folded(own) for cell, own in zip(found, self.cells, strict=False))
        shared = len(self._name_of.keys() & found)
        if shared > 1 or (in_place and len(reading.known(cells)) > 1):
            raise BadRow(
                f"this is another header, with other columns than the one in line {self.line}",
                "Save each table as a file of its own, or give them the same columns.",
            )
        return None

    def is_title(self, cells: list[str]) -> bool:
        """Whether the row is like one above the header: the same, or as narrow, or with the same first cell."""
        count = _filled_count(cells)
        for title in self.titles:
            if count == _filled_count(title) and (count < _filled_count(self.cells) or cells[0] == title[0]):
                return True
        return False


def find_header(start: str, reading: Reading, usual_separator: str) -> TableHeader:
    """The separator that shows the most field names wins. Only a table without any has its separator guessed."""
    samples = {separator: _sample(start, separator) for separator in (usual_separator, *SEPARATORS)}
    headers = {}
    for separator, records in samples.items():
        index = _header_by_names([record.cells for record in records], reading)
        if index is not None:
            headers[separator] = index
    if headers:
        separator = max(headers, key=lambda one: _merit(samples[one], headers[one], reading))
    elif usual_separator == "\t" and "\t" in start:
        separator = "\t"
    else:
        # The library is sound on numbers, but the commas of prose mislead it, so it only decides between tables.
        possible = [one for one, records in samples.items() if _width(records) > 1 and _is_regular(records)]
        detected = detect_separator(start[:_DETECTOR_CHARACTERS], possible) if len(possible) > 1 else None
        separator = detected or next(iter(possible), usual_separator)

    records = samples[separator]
    rows = [record.cells for record in records]
    dialect = _dialect(start, separator)
    index = headers[separator] if headers else _header_above_numbers(rows)
    if index is None:
        return TableHeader(dialect, [str(number) for number in range(1, _width(records) + 1)])
    line, _, header = records[index]
    if len(header) > 1 and all(cell == f" {cell.strip()}" for cell in header[1:]):
        dialect = Dialect(separator, spaced=True)
    text = start.split("\n", line)[line - 1]
    return TableHeader(dialect, _column_names(header, line, reading), line, header, rows[:index], text)


def _dialect(start: str, separator: str) -> Dialect:
    """In a table that is typed with a space after every separator, that space is not part of a cell."""
    spaced = start.count(separator) == start.count(separator + " ") > 0 and separator in start.partition("\n")[0]
    return Dialect(separator, spaced=spaced)


def _sample(start: str, separator: str) -> list[TableRecord]:
    sample: list[TableRecord] = []
    records = read_records(io.StringIO(start), _dialect(start, separator), cell_limit=MAX_ROW_CHARACTERS)
    with contextlib.suppress(TableError):
        filled = (one for one in records if _filled_count(one.cells) and not one.cells[0].startswith("sep="))
        sample.extend(itertools.islice(filled, _SAMPLE_ROWS))
    return sample


def _filled_count(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _width(records: list[TableRecord]) -> int:
    widths = Counter(len(record.cells) for record in records)
    return max(widths, key=lambda one: (widths[one], one), default=1)


def _is_regular(records: list[TableRecord]) -> bool:
    width = _width(records)
    return sum(len(record.cells) == width for record in records) > 0.8 * len(records)


def _merit(records: list[TableRecord], index: int, reading: Reading) -> tuple[bool, int, int, int]:
    """Under the wrong separator, a line of prose may show a field's name too, but it does not head a table."""
    line, _, cells = records[index]
    heads_table = index == 0 or (_width(records[index:]) == len(cells) and _is_regular(records[index:]))
    is_short = all(len(cell) < _LONGEST_NAME for cell in cells)
    return heads_table and is_short, len(reading.known(cells)), -line, _filled_count(cells)


def _first_full(rows: list[list[str]]) -> int:
    counts = [_filled_count(cells) for cells in rows]
    return counts.index(max(counts))


def _header_by_names(rows: list[list[str]], reading: Reading) -> int | None:
    """The first row of field names with nothing but titles above it."""
    if not rows:
        return None
    by_number = bool(reading.named_fields) and all(name.isdigit() for name in reading.named_fields)
    full = _first_full(rows)
    candidates = range(len(rows) if _filled_count(rows[full]) == 1 else full + 1)
    best = max(candidates, key=lambda index: len(reading.known(rows[index])))
    known, count = len(reading.known(rows[best])), _filled_count(rows[best])
    # Where columns are given by number, one cell such as "question" is more likely a class than a name.
    if by_number:
        return best if known > 1 or known == count == 1 == _filled_count(rows[full]) else None
    if known:
        return best
    # A title with commas in it may be as wide as the table.
    return next((index for index, cells in enumerate(rows[: full + 4]) if len(reading.known(cells)) > 1), None)


def _header_above_numbers(rows: list[list[str]]) -> int | None:
    if not rows:
        return None
    full = _first_full(rows)
    header = rows[full]
    if any(map(_NUMBER.fullmatch, header)):
        return None
    below = [cells for cells in rows[full + 1 :] if [*map(folded, cells)] != [*map(folded, header)]]
    for column, cell in enumerate(header):
        numbers = [len(cells) > column and _NUMBER.fullmatch(cells[column]) for cells in below]
        if len(numbers) > 1 and all(numbers) and cell.strip():
            return full
    return None


def _column_names(header: list[str], line: int, reading: Reading) -> list[str]:
    names = [cell.strip() for cell in header]
    for name, count in Counter(map(folded, filter(None, names))).items():
        if count > 1:
            raise BadRow(f"in line {line}, {count} columns are named {name!r}", "Give each its own name.")
    for number in reading.named_fields:
        if number.isdigit() and number not in names and 1 <= int(number) <= len(names):
            names[int(number) - 1] = number
    if any(name.isdigit() for name in reading.named_fields):
        reading.remark("rows taken for a header, although columns are given by number", f"line {line}")
    return names
