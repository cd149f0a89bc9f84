"""Collects the rows that a reader finds into columns of numbers."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onward.report.parse import limits
from onward.report.parse.cells import is_time_with_unit, number, without_thousands_points
from onward.report.parse.log_file import LogFile
from onward.report.parse.names import (
    LABEL_FIELDS,
    OTHER,
    ROUTINE,
    TIME_FIELDS,
    UNREADABLE,
    WHOLE_FIELDS,
    Meaning,
    field_of,
    is_measure,
    may_be_a_step,
    meaning_of,
)
from onward.report.parse.run_log import Floats, Indices, Mask

_BATCH_CELLS = 4000  # larger batches outlive the young generation, and the garbage collector slows them
_OUT_OF = re.compile(r"\s*(\d[\d,]*) ?(?:/|of) ?(\d[\d,]*)\s*")
_LIKE_A_NUMBER = re.compile(r"\s*[-+\N{MINUS SIGN}]?([\d.,'\s]+(e[-+]?\d+)?%?|nan|inf|infinity|tensor\(.*)\s*", re.I)
_LIKE_A_FIGURE = re.compile(r"\[?[-+]?\d[\d.,]*( ?[a-z/%]{1,10}|( ?/ ?| of |, )[-\d].*)\]?", re.IGNORECASE)
_LONGEST_FIGURE = 60


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    meaning: Meaning
    places: Indices  # of the rows that have a value, rising
    values: Floats

    def __len__(self) -> int:
        return len(self.places)

    @property
    def stem(self) -> str:
        """The name without its unit."""
        return self.name.partition(" (")[0]

    def between(self, first: float, end: float) -> "Column":
        rows = slice(*np.searchsorted(self.places, [first, end]))
        return replace(self, places=self.places[rows], values=self.values[rows])

    def where(self, keep: Mask | Indices) -> "Column":
        if keep.dtype == bool and keep.all():
            return self
        return replace(self, places=self.places[keep], values=self.values[keep])

    def at(self, places: Indices) -> Floats:
        """The values in those rows; NaN where there is none."""
        if np.array_equal(places, self.places):
            return self.values
        if not len(self):
            return np.full(len(places), np.nan)
        found = np.searchsorted(self.places, places).clip(max=len(self) - 1)
        return np.where(self.places[found] == places, self.values[found], np.nan)


def joined(columns: Sequence[Column]) -> Column:
    """The columns as one, with their units applied. Where several fill a row, the first counts."""
    places, first = np.unique(np.concatenate([column.places for column in columns]), return_index=True)
    values = np.concatenate([column.values * (column.meaning.scale or 1) for column in columns])
    return Column(columns[0].name, replace(columns[0].meaning, scale=1), places, values[first])


class LogRows:
    """Rows with the same names are converted together, which is several times quicker than one by one."""

    def __init__(self, source: LogFile) -> None:
        self.source = source
        self.labels: dict[str, int] = {}  # the values of a label column are places in this
        self._waiting: defaultdict[tuple[str, ...], list[tuple[int, Sequence[Any]]]] = defaultdict(list)
        self._waiting_cells = 0
        self._parts: dict[str, tuple[Meaning, list[tuple[Indices, Floats]]]] = {}
        self._others = 0  # how many of the parts are of unknown metrics
        self._first_without_room: str | None = None
        self._has_decimal_commas = False  # this tells what 1,200 is under a name that is not known
        self._passed_over: dict[str, int] = {}  # name -> a row in which it holds more than a number
        self._unreadable: dict[str, tuple[int, Any]] = {}

    def add(self, place: int, names: tuple[str, ...], cells: Sequence[Any]) -> None:
        self._waiting[names].append((place, cells))
        self._waiting_cells += len(names) + 1
        if self._waiting_cells > _BATCH_CELLS:
            self._convert()

    def pass_over(self, name: str, place: int) -> None:
        """Notes a figure that gives no curve, so that the report can name it."""
        if name in self._passed_over or len(self._passed_over) < limits.OTHER_METRICS:
            self._passed_over[name] = place

    def has_measure(self) -> bool:
        self._convert()
        return any(is_measure(meaning.field) for meaning, _ in self._parts.values())

    def take_columns(self) -> list[Column]:
        self._convert()
        for name, (place, cell) in self._unreadable.items():
            self.source.warnings.append(
                f"values of {name!r} that are not numbers are left out, first {str(cell)[:40]!r} in row {place}"
            )
        if self._first_without_room is not None:
            self.source.warnings.append(
                f"unknown metrics after the first {limits.OTHER_METRICS:,} are left out, "
                f"first {self._first_without_room[:40]!r}"
            )
        columns = [
            Column(name, UNREADABLE, np.array([place]), np.zeros(1)) for name, place in self._passed_over.items()
        ]
        for name in list(self._parts):
            meaning, parts = self._parts.pop(name)
            places, values = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
            # Most columns fill the same rows, and can share one array.
            places = next((other.places for other in columns[-8:] if np.array_equal(other.places, places)), places)
            column = Column(name, meaning, places, values)
            columns.append(column.where(np.argsort(places, kind="stable")) if (np.diff(places) < 0).any() else column)
        return columns

    def _convert(self) -> None:
        waiting, self._waiting, self._waiting_cells = self._waiting, defaultdict(list), 0
        for names, rows in waiting.items():
            places = np.array([place for place, _ in rows], np.intp)
            columns = list(zip(names, zip(*(cells for _, cells in rows), strict=True), strict=True))
            self._has_decimal_commas |= any(_is_a_loss_with_commas(name, cells) for name, cells in columns)
            for name, cells in columns:
                self._add_column(name, places, cells)

    def _add_column(self, name: str, places: Indices, cells: Sequence[Any]) -> None:
        meaning = meaning_of(name) or OTHER
        if isinstance(cells[0], dict):
            self._add_nested(name, places, cells)
        elif _is_step_and_total(name, meaning, cells):
            self._add_step_and_total(name, meaning, places, cells)
        elif meaning.field in (OTHER.field, ROUTINE.field):
            self._add_other(name, meaning, places, cells)
        elif meaning.field in LABEL_FIELDS:
            codes = [self.labels.setdefault(str(cell or "").strip(), len(self.labels)) for cell in cells]
            self._keep(name, meaning, places, np.array(codes, float))
        else:
            if meaning.field in WHOLE_FIELDS and meaning.scale is None and isinstance(cells[0], str):
                cells = without_thousands_points(cells) if "." in "".join(map(str, cells)) else cells
            try:
                self._keep(name, meaning, places, np.fromiter(map(float, cells), float, len(cells)))
            except (ValueError, TypeError, OverflowError):
                self._add_one_by_one(name, meaning, places, cells)

    def _add_nested(self, name: str, places: Indices, cells: Sequence[Any]) -> None:
        inner: defaultdict[str, dict[int, Any]] = defaultdict(dict)
        for index, cell in enumerate(cells):
            for key, value in cell.items() if isinstance(cell, dict) else ():
                inner[key][index] = value
        for key, values in inner.items():
            self._add_column(f"{name}/{key}", places[list(values)], list(values.values()))

    def _add_step_and_total(self, name: str, meaning: Meaning, places: Indices, cells: Sequence[Any]) -> None:
        pairs = [_OUT_OF.fullmatch(str(cell)) for cell in cells]
        self._add_column(name, places, [pair[1] if pair else cell for pair, cell in zip(pairs, cells, strict=True)])
        if meaning.field != "epoch":
            total = "unnamed total" if meaning == OTHER else "total steps"
            self._add_column(total, places, [pair[2] if pair else None for pair in pairs])

    def _add_other(self, name: str, meaning: Meaning, places: Indices, cells: Sequence[Any]) -> None:
        if not name.strip() or isinstance(cells[0], bool):
            return
        if self._has_decimal_commas:
            cells = without_thousands_points(cells)
        try:
            values = np.fromiter(map(float, cells), float, len(cells))
        except (ValueError, TypeError, OverflowError):
            read = (_number_or_none(cell, self._has_decimal_commas) for cell in cells)
            numbers = {index: value for index, value in enumerate(read) if value is not None}
            last = next((index for index in reversed(range(len(cells))) if cells[index] and index not in numbers), None)
            if last is not None and meaning == OTHER and _LIKE_A_FIGURE.fullmatch(str(cells[last])[:_LONGEST_FIGURE]):
                self.pass_over(name, places[last])
            places, values = places[list(numbers)], np.fromiter(numbers.values(), float, len(numbers))
        if len(values) and self._has_room(name, values):
            self._others += name not in self._parts
            self._keep(name, meaning, places, values)

    def _has_room(self, name: str, values: Floats) -> bool:
        # As much again is kept for metrics that went wrong.
        room = limits.OTHER_METRICS * (1 if np.isfinite(values).all() else 2)
        if name in self._parts or self._others < room:
            return True
        self._first_without_room = self._first_without_room or name
        return False

    def _add_one_by_one(self, name: str, meaning: Meaning, places: Indices, cells: Sequence[Any]) -> None:
        values = {}
        for index, cell in enumerate(cells):
            try:
                if cell != "" and (value := number(cell, meaning.field)) is not None:
                    values[index] = value
            except ValueError:
                self._unreadable.setdefault(name, (places[index], cell))
        first = str(cells[next(iter(values), 0)])
        if (meaning.field in TIME_FIELDS and is_time_with_unit(first)) or first.endswith("%"):
            meaning = replace(meaning, scale=1)  # these carry their unit
        self._keep(name, meaning, places[list(values)], np.fromiter(values.values(), float, len(values)))

    def _keep(self, name: str, meaning: Meaning, places: Indices, values: Floats) -> None:
        self._parts.setdefault(name, (meaning, []))[1].append((places, values))
        if len(self._parts) - self._others > limits.COLUMNS:
            raise limits.PastLimit(self.source.path, f"logs over {limits.COLUMNS:,} quantities")


def _is_step_and_total(name: str, meaning: Meaning, cells: Sequence[Any]) -> bool:
    """Such as ms-swift's `120/200`."""
    first = next((cell for cell in cells if cell), None)
    if not isinstance(first, str) or not _OUT_OF.fullmatch(first):
        return False
    return meaning.field in ("step", "epoch") or (meaning == OTHER and may_be_a_step(name))


def _is_a_loss_with_commas(name: str, cells: Sequence[Any]) -> bool:
    return isinstance(cells[0], str) and is_measure(field_of(name)) and "," in "".join(map(str, cells))


def _number_or_none(cell: object, decimal_commas: bool) -> float | None:
    """A text that is not a number is common under an unknown name, so it is turned away early."""
    if isinstance(cell, str):
        if len(cell) > _LONGEST_FIGURE or not _LIKE_A_NUMBER.fullmatch(cell):
            return None
    elif isinstance(cell, bool) or not isinstance(cell, int | float):
        return None
    with contextlib.suppress(ValueError):
        return number(cell, "" if decimal_commas else "tokens")
    return None
