"""The one reader of delimited tables, for data and for logs. Each of them knows its own header when it sees it."""

import contextlib
import csv
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

SEPARATORS = (",", "\t", ";", "|")

_DEFAULT_CELL_LIMIT = 2**17
_cell_limit_lock = threading.Lock()


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoted: bool = True  # otherwise a quotation mark is text like any other
    spaced: bool = False  # spaces after a separator are not part of a cell
    strict: bool = False  # a quotation mark out of place is an error


class TableRecord(NamedTuple):
    line: int
    last_line: int
    cells: list[str]


class TableError(Exception):
    def __init__(self, cause: str, line: int) -> None:
        super().__init__(cause)
        self.line = line
        self.is_past_limit = "field limit" in cause


def read_records(
    lines: Iterable[str], dialect: Dialect, *, first_line: int = 1, cell_limit: int = _DEFAULT_CELL_LIMIT
) -> Iterator[TableRecord]:
    reader = csv.reader(
        lines,
        delimiter=dialect.separator,
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
        skipinitialspace=dialect.spaced,
        strict=dialect.strict,
    )
    while True:
        line = first_line + reader.line_num
        # The limit belongs to the whole process, so it is put back before the caller's code runs again.
        with _cell_limit_lock:
            previous = csv.field_size_limit(cell_limit)
            try:
                cells = next(reader, None)
            except csv.Error as error:
                raise TableError(str(error), line) from None
            finally:
                csv.field_size_limit(previous)
        if cells is None:
            return
        yield TableRecord(line, first_line + reader.line_num - 1, cells)


def split_line(line: str, dialect: Dialect) -> list[str]:
    """The cells of one line, or none where it cannot be a row."""
    with contextlib.suppress(TableError):
        for record in read_records([line], dialect):
            return record.cells
    return []


def detect_separator(sample: str, separators: list[str]) -> str | None:
    """For a table with no header to tell it by. None where it is none of these."""
    import clevercsv

    with contextlib.suppress(clevercsv.Error):
        dialect = clevercsv.Detector().detect(sample, delimiters=separators)
        if dialect is not None and dialect.delimiter in separators:
            return str(dialect.delimiter)
    return None
