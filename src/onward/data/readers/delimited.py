"""CSV and TSV, with or without a header, as people and spreadsheets save them."""

import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from onward.data.readers.headers import TableHeader, find_header
from onward.data.readers.impostors import check_is_text
from onward.data.readers.opening import check_has_no_gap, open_text
from onward.data.rows import MAX_ROW_CHARACTERS, BadRow, Reading, Row, too_large
from onward.errors import InputError
from onward.tables import Dialect, TableError, TableRecord, read_records
from onward.text_files import BYTE_ORDER_MARK

_SAMPLE_CHARACTERS = 2**18
_SEPARATOR_HINT = re.compile("sep=.?")  # Excel's
_QUOTING_ADVICE = 'Put a cell that holds the separator, a quote or a line break in quotes, and double its own ("").'


def read_csv(path: Path, reading: Reading) -> Iterator[Row]:
    return _read_table(path, reading, usual_separator=",")


def read_tsv(path: Path, reading: Reading) -> Iterator[Row]:
    return _read_table(path, reading, usual_separator="\t")


def _read_table(path: Path, reading: Reading, usual_separator: str) -> Iterator[Row]:
    check_is_text(path)
    with open_text(path) as file:
        start = file.read(_SAMPLE_CHARACTERS)
    try:
        header = find_header(start, reading, usual_separator)
    except BadRow as problem:
        raise problem.at(path, "") from None
    if header.dialect.separator == "\t" and '"' not in header.text and _quotes_are_text(path, header):
        header = replace(header, dialect=replace(header.dialect, quoted=False))
        reading.remark("files whose quotes do not enclose cells, and are kept as text", "")

    records = _unambiguous(_records(path, header.dialect), path, header)
    for (line, _, cells), names in _below_headers(_filled(records, reading), path, header, reading):
        if len(cells) != len(names) and (any(names[len(cells) :]) or any(map(str.strip, cells[len(names) :]))):
            separator = header.dialect.separator
            cause = f"the row has {len(cells)} cells where the table has {len(names)}, separated by {separator!r}"
            raise BadRow(cause, _QUOTING_ADVICE).at(path, f"line {line}")
        yield Row(f"line {line}", {name: cell for name, cell in zip(names, cells, strict=False) if name})


def _lines(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        for number in itertools.count(1):
            line = file.readline(MAX_ROW_CHARACTERS + 1)
            if not line:
                return
            if len(line) > MAX_ROW_CHARACTERS:
                raise too_large().at(path, f"line {number}")
            check_has_no_gap(line, path)
            yield line.removeprefix(BYTE_ORDER_MARK)


def _records(path: Path, dialect: Dialect) -> Iterator[TableRecord]:
    try:
        for record in read_records(_lines(path), replace(dialect, strict=True), cell_limit=MAX_ROW_CHARACTERS):
            if record.last_line > record.line and sum(map(len, record.cells)) > MAX_ROW_CHARACTERS:
                raise too_large().at(path, f"line {record.line}")
            yield record
    except TableError as error:
        quotes = BadRow(f"a quote is out of place or never closed ({error})", _QUOTING_ADVICE)
        raise (too_large() if error.is_past_limit else quotes).at(path, f"line {error.line}") from None


def _filled(records: Iterable[TableRecord], reading: Reading) -> Iterator[TableRecord]:
    for record in records:
        cells = record.cells
        if not any(map(str.strip, cells)):
            if cells:
                reading.remark("empty rows, ignored", f"line {record.line}")
        elif not (cells[0].startswith("sep=") and _SEPARATOR_HINT.fullmatch("".join(cells))):
            yield record


def _below_headers(
    records: Iterable[TableRecord], path: Path, header: TableHeader, reading: Reading
) -> Iterator[tuple[TableRecord, list[str]]]:
    """Each row with the names of its columns. Exports that were joined each bring their titles and their header."""
    names = header.names
    waiting: deque[TableRecord] = deque()  # they may be the titles of a repeated header
    for record in records:
        position = f"line {record.line}"
        if record.line <= header.line:
            if record.line < header.line:
                reading.remark("rows above the header, ignored", position)
            continue
        try:
            repeated = header.repeated_in(record.cells, reading)
        except BadRow as problem:
            raise problem.at(path, position) from None
        if repeated is None:
            waiting.append(record)
            if len(waiting) > len(header.titles):
                yield waiting.popleft(), names
            continue
        for above in waiting:
            if header.is_title(above.cells):
                reading.remark("rows above the header, ignored", f"line {above.line}")
            else:
                yield above, names
        waiting.clear()
        names = repeated
        reading.remark("rows that repeat the header, ignored", position)
    for record in waiting:
        yield record, names


def _quotes_are_text(path: Path, header: TableHeader) -> bool:
    """Programs write TSV with quotes as plain text, and spreadsheets with quotes around cells."""
    has_quotes = has_bare_quote = has_doubled_quote = False
    for cells in _unquoted_rows(path, header):
        if not _has_width(cells, header):
            return False
        for cell in cells:
            if '"' in cell:
                has_quotes = True
                is_enclosed = cell.lstrip(" ").startswith('"')
                has_doubled_quote |= is_enclosed and '""' in cell
                has_bare_quote |= not is_enclosed and '"' in cell.replace('""', "")[:-1]
    if not has_quotes:
        return False
    # A writer that quotes cells would have quoted this one too.
    if has_bare_quote and not has_doubled_quote:
        return True
    try:
        rows = (record.cells for record in _records(path, header.dialect) if record.line > header.line)
        return not all(_has_width(cells, header) for cells in rows)
    except InputError:
        return True


def _unquoted_rows(path: Path, header: TableHeader) -> Iterator[list[str]]:
    for line in itertools.islice(_lines(path), header.line, None):
        yield line.rstrip("\n").split(header.dialect.separator)


def _has_width(cells: list[str], header: TableHeader) -> bool:
    return len(cells) == len(header.names) or not any(map(str.strip, cells)) or header.is_title(cells)


def _unambiguous(records: Iterable[TableRecord], path: Path, header: TableHeader) -> Iterator[TableRecord]:
    """Two stray quotes in a table without quoting make one cell of all the rows between them."""
    settled = len(header.names) == 1
    for record in records:
        if not settled and record.last_line > record.line and _reads_as_rows(record, header):
            if all(_has_width(cells, header) for cells in _unquoted_rows(path, header)):
                raise BadRow(
                    f"the quotes are ambiguous: lines {record.line} to {record.last_line} may be one row with a "
                    "quoted cell, or a row each with quotes as text",
                    f"Save the table as JSON Lines. Or, if each line is a row: {_QUOTING_ADVICE}",
                ).at(path, f"line {record.line}")
            settled = True
        yield record


def _reads_as_rows(record: TableRecord, header: TableHeader) -> bool:
    """Prose has a space after its commas, and code has its tabs at the start of a line and its semicolons last."""
    separator = header.dialect.separator
    lines = [line for line in separator.join(record.cells).split("\n") if line.strip()]
    like_rows = 0
    for line in lines:
        cells = line.split(separator)
        is_prose = not header.dialect.spaced and separator != "\t" and separator + " " in line
        has_ends = separator == "\t" or bool(cells[-1])
        like_rows += len(cells) == len(header.names) and bool(cells[0]) and has_ends and not is_prose
    return len(lines) > 1 and 2 * like_rows > len(lines)
