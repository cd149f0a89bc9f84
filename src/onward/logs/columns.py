"""Collects the rows that a reader finds into columns of numbers, and drops what has no known name."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onward.logs import limits
from onward.logs.cells import number, without_thousands_points
from onward.logs.names import LABEL_FIELDS, TIME_FIELDS, WHOLE_FIELDS, Meaning, is_measure, meaning_of
from onward.logs.record import Floats, Indices, Mask
from onward.logs.source import Source

_BATCH_CELLS = 4000  # larger batches outlive the young generation, and the garbage collector slows them


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    meaning: Meaning
    places: Indices  # of the rows that have a value, rising
    values: Floats

    def __len__(self) -> int:
        return len(self.places)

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


class Rows:
    """Rows with the same names are converted together, which is several times quicker than one by one."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.labels: dict[str, int] = {}  # the values of a label column are places in this
        self._waiting: defaultdict[tuple[str, ...], list[tuple[int, Sequence[Any]]]] = defaultdict(list)
        self._waiting_cells = 0
        self._parts: dict[str, tuple[Meaning, list[tuple[Indices, Floats]]]] = {}
        self._unreadable: dict[str, tuple[int, Any]] = {}

    def add(self, place: int, names: tuple[str, ...], cells: Sequence[Any]) -> None:
        self._waiting[names].append((place, cells))
        self._waiting_cells += len(names) + 1
        if self._waiting_cells > _BATCH_CELLS:
            self._convert()

    def has_measure(self) -> bool:
        self._convert()
        return any(is_measure(meaning.field) for meaning, _ in self._parts.values())

    def take_columns(self) -> list[Column]:
        self._convert()
        for name, (place, cell) in self._unreadable.items():
            self.source.warnings.append(
                f"values of {name!r} that are not numbers are left out, first {str(cell)[:40]!r} in row {place}"
            )
        columns: list[Column] = []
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
            for name, cells in zip(names, zip(*(cells for _, cells in rows), strict=True), strict=True):
                self._add_column(name, places, cells)

    def _add_column(self, name: str, places: Indices, cells: Sequence[Any]) -> None:
        if isinstance(cells[0], dict):
            self._add_nested(name, places, cells)
        elif not (meaning := meaning_of(name)):
            self._add_non_finite(name, places, cells)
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

    def _add_non_finite(self, name: str, places: Indices, cells: Sequence[Any]) -> None:
        """Of a quantity with no known name, only that it went wrong is of use."""
        if isinstance(cells[0], float):
            bad = [index for index, cell in enumerate(cells) if isinstance(cell, float) and not math.isfinite(cell)]
            if bad:
                self._keep(name, Meaning(f"non_finite/{name}"), places[bad], np.full(len(bad), np.nan))

    def _add_one_by_one(self, name: str, meaning: Meaning, places: Indices, cells: Sequence[Any]) -> None:
        values = {}
        for index, cell in enumerate(cells):
            try:
                if cell != "" and (value := number(cell, meaning.field)) is not None:
                    values[index] = value
            except ValueError:
                self._unreadable.setdefault(name, (places[index], cell))
        first = str(cells[next(iter(values), 0)])
        if (meaning.field in TIME_FIELDS and ":" in first) or first.endswith("%"):
            meaning = replace(meaning, scale=1)  # these carry their unit
        self._keep(name, meaning, places[list(values)], np.fromiter(values.values(), float, len(values)))

    def _keep(self, name: str, meaning: Meaning, places: Indices, values: Floats) -> None:
        self._parts.setdefault(name, (meaning, []))[1].append((places, values))
        if len(self._parts) > limits.COLUMNS:
            raise limits.PastLimit(self.source.path, f"logs over {limits.COLUMNS:,} quantities")
