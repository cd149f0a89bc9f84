"""CSV and TSV, with or without a header, as people and spreadsheets save them."""

import contextlib
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, TextIO

from onward.data.formats.opening import check_is_text, open_text
from onward.data.rows import MAX_ROW_CHARACTERS, BadRow, Reading, Row, folded, too_large
from onward.errors import InputError

_SEPARATORS = ",;\t|"
_SAMPLE_CHARACTERS = 2**18
_SAMPLE_ROWS = 50
_NUMBER = re.compile(r"\s*[-+]?\d+([.,]\d+)?\s*")
_QUOTING_ADVICE = 'Put a cell that holds the separator, a quote or a line break in quotes, and double its own ("").'

_Record = tuple[int, list[str]]  # its first line, and its cells
_Quoting = Literal[0, 3]


def read_csv(path: Path, reading: Reading) -> Iterator[Row]:
    return _read_table(path, reading, usual_separator=",")


def read_tsv(path: Path, reading: Reading) -> Iterator[Row]:
    return _read_table(path, reading, usual_separator="\t")


def _read_table(path: Path, reading: Reading, usual_separator: str) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_text(path) as file:
        start = file.read(_SAMPLE_CHARACTERS)
    check_is_text(start, path)
    separator = max(usual_separator + _SEPARATORS, key=lambda one: _fitness(start, one, reading, usual_separator))
    quoting: _Quoting = csv.QUOTE_MINIMAL
    if separator == "\t" and not _is_regular(path, csv.QUOTE_MINIMAL) and _is_regular(path, csv.QUOTE_NONE):
        quoting = csv.QUOTE_NONE
        reading.remark("files whose quotes do not enclose cells, and are kept as text", "")

    records = _filled(_records(path, separator, quoting, spaced=_is_spaced(start, separator)), reading)
    sample = list(itertools.islice(records, _SAMPLE_ROWS))
    if not sample:
        return
    header = _find_header([cells for _, cells in sample], reading)
    if header is None:
        names = [str(number) for number in range(1, _usual_width([cells for _, cells in sample]) + 1)]
    else:
        for line, _ in sample[:header]:
            reading.remark("rows above the header, passed over", f"line {line}")
        names = _column_names(path, sample[header], reading)
        del sample[: header + 1]
    needed = max(column for column, name in enumerate(names, 1) if name)
    for line, cells in itertools.chain(sample, records):
        if len(cells) < needed or any(cell.strip() for cell in cells[len(names) :]):
            cause = f"the row has {len(cells)} cells where the table has {len(names)}, separated by {separator!r}"
            raise BadRow(cause, _QUOTING_ADVICE).at(path, f"line {line}")
        yield Row(f"line {line}", {name: cell for name, cell in zip(names, cells, strict=False) if name})


def _records(path: Path, separator: str, quoting: _Quoting, *, spaced: bool = False) -> Iterator[_Record]:
    with open_text(path) as file:
        reader = csv.reader(
            _bounded_lines(file), delimiter=separator, quoting=quoting, skipinitialspace=spaced, strict=True
        )
        line = 1
        try:
            for cells in reader:
                if sum(map(len, cells)) > MAX_ROW_CHARACTERS:
                    raise too_large()
                yield line, cells
                line = reader.line_num + 1
        except BadRow as problem:
            raise problem.at(path, f"line {line}") from None
        except csv.Error as error:
            quotes = BadRow(f"a quote is out of place or never closed ({error})", _QUOTING_ADVICE)
            raise (too_large() if "field limit" in str(error) else quotes).at(path, f"line {line}") from None


def _bounded_lines(file: TextIO) -> Iterator[str]:
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_large()
        yield line


def _filled(records: Iterator[_Record], reading: Reading) -> Iterator[_Record]:
    for line, cells in records:
        if line == 1 and re.fullmatch("sep=.?", "".join(cells)):  # Excel's hint
            continue
        if any(cell.strip() for cell in cells):
            yield line, cells
        elif cells:
            reading.remark("empty rows, passed over", f"line {line}")


def _fitness(start: str, separator: str, reading: Reading, usual_separator: str) -> tuple[int, float, bool]:
    """Names in a header tell most; then, how many rows come out with the same number of cells, above one."""
    rows: list[list[str]] = []
    with contextlib.suppress(csv.Error):  # the sample may end within a cell
        rows.extend(itertools.islice(filter(None, csv.reader(io.StringIO(start), delimiter=separator)), _SAMPLE_ROWS))
    if not rows:
        return 0, 0.0, False
    names = max(_known_names(cells, reading) for cells in rows)
    width = _usual_width(rows)
    regular = sum(len(cells) == width for cells in rows) / len(rows)
    named_alone = (
        width > 1 and names and not any(len(cells) == width and _known_names(cells, reading) for cells in rows)
    )
    return names, regular if width > 1 and regular > 0.8 and not named_alone else 0.0, separator == usual_separator


def _is_spaced(start: str, separator: str) -> bool:
    """Whether the table is typed with a space after every separator, which is then no part of a cell."""
    return start.count(separator) == start.count(separator + " ") > 0 and separator in start.partition("\n")[0]


def _is_regular(path: Path, quoting: _Quoting) -> bool:
    """Programs write TSV with quotes as plain text, and spreadsheets with quotes around cells."""
    try:
        widths = {len(cells) for _, cells in _records(path, "\t", quoting) if len(cells) > 1}
    except InputError:
        return False
    return len(widths) <= 1


def _usual_width(rows: list[list[str]]) -> int:
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: (counts[width], width))


def _known_names(cells: list[str], reading: Reading) -> int:
    named = {folded(name) for name in reading.named_fields if not name.isdigit()}
    return len({folded(cell) for cell in cells} & (named | reading.usual_fields))


def _find_header(rows: list[list[str]], reading: Reading) -> int | None:
    """The first row of field names with nothing but titles above it, or a row of words above numbers."""
    filled = [sum(bool(cell.strip()) for cell in cells) for cells in rows]
    full = next(index for index, count in enumerate(filled) if count == max(filled))
    candidates = range(len(rows) if max(filled) == 1 else full + 1)
    best = max(candidates, key=lambda index: _known_names(rows[index], reading))
    known = _known_names(rows[best], reading)
    by_number = bool(reading.named_fields) and all(name.isdigit() for name in reading.named_fields)
    # Where columns are given by number, one cell such as "question" is more likely a class than a name.
    if known > (1 if by_number and filled[best] > 1 else 0):
        return best
    below = rows[full + 1 :]
    for column, cell in enumerate(rows[full]):
        numbers = [len(cells) > column and _NUMBER.fullmatch(cells[column]) for cells in below]
        if len(numbers) > 1 and all(numbers) and cell.strip() and not any(map(_NUMBER.fullmatch, rows[full])):
            return full
    return None


def _column_names(path: Path, header: _Record, reading: Reading) -> list[str]:
    line, cells = header
    names = [cell.strip() for cell in cells]
    for name, count in Counter(map(folded, filter(None, names))).items():
        if count > 1:
            raise BadRow(f"{count} columns are named {name!r}", "Give each its own name.").at(path, f"line {line}")
    for number in reading.named_fields:
        if number.isdigit() and number not in names and 1 <= int(number) <= len(names):
            names[int(number) - 1] = number
    if any(name.isdigit() for name in reading.named_fields):
        reading.remark("rows taken for a header, although columns are given by number", f"line {line}")
    return names
