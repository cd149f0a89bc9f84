"""The lengths of more examples than an array should hold. They answer as that array would, in little memory."""

import itertools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Numbers = NDArray[np.int64]

_BLOCK = 2**18


class Lengths(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def at(self, indices: Numbers) -> Numbers: ...

    @abstractmethod
    def runs(self) -> Iterator[tuple[Numbers, Numbers]]:
        """Neighbours of one length, in blocks: the index at which each run ends, and its length."""

    def __getitem__(self, indices: ArrayLike | slice) -> Numbers:
        if isinstance(indices, slice):
            indices = np.arange(*indices.indices(len(self)))
        wanted = np.asarray(indices, dtype=np.int64)
        return self.at(wanted.ravel()).reshape(wanted.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Numbers:
        return self[:]

    def tolist(self) -> list[int]:
        return list(self[:].tolist())

    def counted_runs(self) -> Iterator[tuple[Numbers, Numbers, Numbers]]:
        """Each run's first index, its examples and their length."""
        done = 0
        for ends, values in self.runs():
            counts = np.diff(ends, prepend=done)
            done = int(ends[-1])
            yield ends - counts, counts, values

    @cached_property
    def examples_by_length(self) -> dict[int, int]:
        found: Counter[int] = Counter()
        for _, counts, values in self.counted_runs():
            totals = np.bincount(values, counts)
            found.update({length: int(totals[length]) for length in np.flatnonzero(totals).tolist()})
        return dict(sorted(found.items()))

    def max(self) -> int:
        return max(self.examples_by_length)

    def sum(self) -> int:
        return sum(length * count for length, count in self.examples_by_length.items())

    def mean(self) -> float:
        return self.sum() / len(self)


AnyLengths = Numbers | Lengths


class Runs(Lengths):
    """As packed text has them: a few runs, of any number of examples."""

    def __init__(self, ends: ArrayLike, values: ArrayLike) -> None:
        self._ends, self._values = np.asarray(ends, dtype=np.int64), np.asarray(values, dtype=np.int64)

    def __len__(self) -> int:
        return int(self._ends[-1])

    def at(self, indices: Numbers) -> Numbers:
        return self._values[np.searchsorted(self._ends, indices, side="right")]

    def runs(self) -> Iterator[tuple[Numbers, Numbers]]:
        yield self._ends, self._values

    def changed(self, indices: Numbers, values: Numbers) -> "Runs":
        ends = np.unique(np.concatenate([self._ends, indices, indices + 1]))
        ends = ends[ends > 0]
        lengths = self.at(ends - 1)
        lengths[np.searchsorted(ends, indices + 1)] = values
        return Runs(ends, lengths)


class Differences(Lengths):
    """Of examples that lie end to end, from an array on disk of where each ends."""

    def __init__(self, ends: Any) -> None:
        self._ends = ends

    def __len__(self) -> int:
        return len(self._ends)

    def at(self, indices: Numbers) -> Numbers:
        starts, ends = self._ends[np.stack([np.maximum(indices - 1, 0), indices])]
        return np.asarray(ends - starts * (indices > 0))

    def runs(self) -> Iterator[tuple[Numbers, Numbers]]:
        before = 0
        for first in range(0, len(self), _BLOCK):
            ends = self._ends[first : first + _BLOCK]
            yield np.arange(first + 1, first + 1 + len(ends)), np.diff(ends, prepend=before)
            before = ends[-1]


class _Joined(Lengths):
    def __init__(self, parts: Sequence[Lengths]) -> None:
        self._parts = parts
        self._starts = list(itertools.accumulate(map(len, parts), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def at(self, indices: Numbers) -> Numbers:
        owners, lengths = np.searchsorted(self._starts, indices, side="right") - 1, np.empty_like(indices)
        for owner in np.unique(owners).tolist():
            lengths[owners == owner] = self._parts[owner].at(indices[owners == owner] - self._starts[owner])
        return lengths

    def runs(self) -> Iterator[tuple[Numbers, Numbers]]:
        for start, part in zip(self._starts, self._parts, strict=False):
            for ends, values in part.runs():
                yield ends + start, values


class Removal:
    """Numbers the indices that are left once the `removed` ones, which are sorted, are taken out."""

    def __init__(self, removed: Numbers) -> None:
        self.removed = removed
        self._kept_before = removed - np.arange(len(removed))

    def original(self, indices: Any) -> Any:
        return indices + np.searchsorted(self._kept_before, indices, side="right")


class _Without(Lengths):
    def __init__(self, whole: Lengths, removal: Removal) -> None:
        self._whole, self._removal = whole, removal

    def __len__(self) -> int:
        return len(self._whole) - len(self._removal.removed)

    def at(self, indices: Numbers) -> Numbers:
        return self._whole.at(self._removal.original(indices))

    def runs(self) -> Iterator[tuple[Numbers, Numbers]]:
        for ends, values in self._whole.runs():
            yield ends - np.searchsorted(self._removal.removed, ends), values


def _as_runs(lengths: AnyLengths) -> Lengths:
    return lengths if isinstance(lengths, Lengths) else Runs(np.arange(1, len(lengths) + 1), lengths)


def joined(parts: Sequence[AnyLengths]) -> AnyLengths:
    if any(isinstance(part, Lengths) for part in parts):
        return _Joined([_as_runs(part) for part in parts])
    return np.concatenate(parts)


def without(lengths: AnyLengths, removal: Removal) -> AnyLengths:
    return _Without(lengths, removal) if isinstance(lengths, Lengths) else np.delete(lengths, removal.removed)


def examples_by_length(lengths: AnyLengths) -> dict[int, int]:
    """Shortest first."""
    return _as_runs(lengths).examples_by_length


def longest_indices(lengths: AnyLengths, count: int) -> list[int]:
    """Of that many of the longest examples, in no order."""
    if not isinstance(lengths, Lengths):
        return list(np.argpartition(lengths, -count)[-count:].tolist())
    wanted: dict[int, int] = {}
    for length, examples in reversed(lengths.examples_by_length.items()):
        if count > 0:
            wanted[length] = min(count, examples)
        count -= examples
    indices: list[int] = []
    for starts, counts, values in lengths.counted_runs():
        for run in np.flatnonzero(np.isin(values, list(wanted))).tolist():
            if (length := int(values[run])) in wanted:
                taken = min(wanted[length], int(counts[run]))
                indices += range(starts[run], starts[run] + taken)
                wanted[length] -= taken
        wanted = {length: left for length, left in wanted.items() if left}
        if not wanted:
            break
    return indices
