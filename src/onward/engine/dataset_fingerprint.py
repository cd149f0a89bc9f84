"""Recognises the dataset of a custom loop, so that a resume on other data is refused."""

import contextlib
import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from onward.checkpoint.migration import TABLE_MARK
from onward.checkpoint.state_files import checksum_of
from onward.errors import InputError

# Past these, evenly spaced rows stand for the whole, so that a launch stays quick.
_MOST_BYTES = 256 * 2**20
_MOST_ITEMS = 20_000
_MOST_TABLE_CHARACTERS = 32 * 2**20
_TABLE_SWEEPS = 200
_MOST_COLUMNS = 100
_MOST_DEPTH = 4
_LONGEST_PATH = 4096  # a longer text is content


def describe_dataset(dataset: Any, leave_out: Iterable[Any] = ()) -> tuple[str, bool]:
    """Its length and content, and whether any content was found. `leave_out` is what changes in training."""
    found = list(_marks(dataset, {id(value) for value in leave_out}, 0))
    marks = [mark for mark in found if not mark.startswith(TABLE_MARK)]
    content = f" ({marks[0] if len(marks) == 1 else checksum_of(marks)})" if marks else ""
    tables = "".join(mark for mark in found if mark.startswith(TABLE_MARK))
    return f"{len(dataset)} examples{content}{tables}", bool(found)


def _marks(value: Any, leave_out: set[int], depth: int) -> Iterator[str]:
    """Never through `dataset[i]`, which may be slow, random or have effects of its own."""
    if (given := getattr(value, "fingerprint", None)) is not None:
        yield str(given() if callable(given) else given)
    elif id(value) in leave_out or depth > _MOST_DEPTH:
        return
    elif _is_table(value):
        yield TABLE_MARK + checksum_of(list(_table_marks(value)))
    elif isinstance(value, str | bytes):
        yield checksum_of(value[:: math.ceil(len(value) / _MOST_BYTES)])
    elif isinstance(value, torch.Tensor | np.ndarray | list | tuple):
        # Paths are not content: moving the files is not a change.
        if not (depth and _names_a_file(value[0])):
            with contextlib.suppress(InputError):
                yield checksum_of(_sample(value))
    else:
        for part in _parts(value, leave_out):
            yield from _marks(part, leave_out, depth + 1)


def _parts(dataset: Any, leave_out: set[int]) -> list[Any]:
    """The datasets that it wraps, and its attributes, or their columns, that have a row for each example."""
    if isinstance(dataset, TensorDataset | ConcatDataset):
        return list(dataset.tensors if isinstance(dataset, TensorDataset) else dataset.datasets)
    if isinstance(dataset, Subset):
        return [dataset.dataset, np.asarray(dataset.indices)]
    rows = len(dataset) if hasattr(dataset, "__len__") else 0

    def is_content(value: Any) -> bool:
        if isinstance(value, str | bytes):
            return len(value) > max(rows, _LONGEST_PATH)
        if isinstance(value, list | tuple) or (isinstance(value, torch.Tensor | np.ndarray) and value.ndim):
            return len(value) >= rows > 0  # longer where examples are windows of it
        return isinstance(value, Dataset) or _is_table(value)

    def columns(value: Any) -> Iterable[Any]:
        has_columns = isinstance(value, Mapping) and id(value) not in leave_out and len(value) <= _MOST_COLUMNS
        return value.values() if has_columns else [value]

    public = [value for name, value in sorted(getattr(dataset, "__dict__", {}).items()) if not name.startswith("_")]
    return [column for value in public for column in columns(value) if is_content(column)]


def _is_table(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("datasets"), "Dataset", ()))


def _table_marks(dataset: Any) -> Iterator[str]:
    """By its stored rows. Its own `_fingerprint` changes with a file's place, and at random after some `map` calls."""
    table, characters = dataset.with_format("arrow"), 0
    places = range(0, len(dataset), max(1, math.ceil(len(dataset) / _MOST_ITEMS)))
    for sweep in range(min(_TABLE_SWEEPS, len(places))):  # each spans the whole table, in case it is the last
        rows = table[list(places[sweep::_TABLE_SWEEPS])].to_pylist()
        text = repr([_without_paths(row) for row in rows])
        yield checksum_of(text)
        characters += len(text)
        if characters > _MOST_TABLE_CHARACTERS:
            return


def _without_paths(cell: Any) -> Any:
    """Moving the files that rows name is not a change. Images and audio are stored as `bytes` and `path`."""
    if isinstance(cell, dict):
        return cell["bytes"] if cell.keys() == {"bytes", "path"} else list(map(_without_paths, cell.values()))
    if isinstance(cell, list) and cell and isinstance(cell[0], dict | str):
        return list(map(_without_paths, cell))
    is_path = isinstance(cell, str) and len(cell) <= _LONGEST_PATH and os.sep in cell and os.path.isfile(cell)
    return None if is_path else cell


def _sample(rows: Any) -> Any:
    excess = len(rows) / _MOST_ITEMS if isinstance(rows, list | tuple) else rows.nbytes / _MOST_BYTES
    rows = rows[:: math.ceil(excess)] if excess > 1 else rows
    return _sample(rows.tolist()) if isinstance(rows, np.ndarray) and rows.dtype.kind in "OSU" else rows


def _names_a_file(row: Any) -> bool:
    if isinstance(row, dict):
        row = list(row.values())
    cells = row if isinstance(row, list | tuple) else [row]
    return any(isinstance(cell, os.PathLike) or (isinstance(cell, str) and os.path.isfile(cell)) for cell in cells)
