"""Recognises the dataset of one's own loop, so that a resume on other data is refused."""

import contextlib
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from onward.core.snapshot import checksum_of
from onward.errors import InputError

# Past these, evenly spaced rows stand for the whole, so that a start stays quick.
_MOST_BYTES = 256 * 2**20
_MOST_ITEMS = 20_000
_MOST_COLUMNS = 100
_MOST_DEPTH = 4
_LONGEST_PATH = 4096  # a longer text is content


def describe_dataset(dataset: Any, leave_out: Iterable[Any] = ()) -> tuple[str, bool]:
    """Its length and content, and whether any content was found. `leave_out` is what changes in training."""
    marks = list(_marks(dataset, {id(value) for value in leave_out}, 0))
    content = f" ({marks[0] if len(marks) == 1 else checksum_of(marks)})" if marks else ""
    return f"{len(dataset)} examples{content}", bool(marks)


def _marks(value: Any, leave_out: set[int], depth: int) -> Iterator[str]:
    """Never through `dataset[i]`, which may be slow, random or have effects of its own."""
    if (given := getattr(value, "fingerprint", None)) is not None:
        yield str(given() if callable(given) else given)
    elif id(value) in leave_out or depth > _MOST_DEPTH:
        return
    elif isinstance(value, str | bytes):
        yield checksum_of(value[:: math.ceil(len(value) / _MOST_BYTES)])
    elif isinstance(value, torch.Tensor | np.ndarray | list | tuple):
        # Paths are no content: moving the files is no change.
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
        return isinstance(value, Dataset)

    def columns(value: Any) -> Iterable[Any]:
        is_table = isinstance(value, Mapping) and id(value) not in leave_out and len(value) <= _MOST_COLUMNS
        return value.values() if is_table else [value]

    public = [value for name, value in sorted(getattr(dataset, "__dict__", {}).items()) if not name.startswith("_")]
    return [column for value in public for column in columns(value) if is_content(column)]


def _sample(rows: Any) -> Any:
    excess = len(rows) / _MOST_ITEMS if isinstance(rows, list | tuple) else rows.nbytes / _MOST_BYTES
    rows = rows[:: math.ceil(excess)] if excess > 1 else rows
    return _sample(rows.tolist()) if isinstance(rows, np.ndarray) and rows.dtype.kind in "OSU" else rows


def _names_a_file(row: Any) -> bool:
    cells = row.values() if isinstance(row, dict) else row if isinstance(row, list | tuple) else [row]
    return any(isinstance(cell, os.PathLike) or (isinstance(cell, str) and os.path.isfile(cell)) for cell in cells)
