"""Arrays in files that are too large to check at every launch. Each block is checked as it is read."""

import mmap
import os
import weakref
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from onward import signals
from onward.atomic_io import OUTAGES
from onward.checksums import new_checksum
from onward.data.memos import keep, memo_path, recall_or_find
from onward.errors import InputError, OnwardError, TemporaryError

BLOCK_BYTES = 2**16  # about what the kernel reads around a page anyway
_SWEEP_BYTES = 2**20
_WINDOW_BYTES = 2**24  # the most that scattered reads hold in memory at once


class DataFault(OnwardError):
    """Tokens that cannot be read as they were. It may come in any step, and the run is then saved first."""


class PassingDataFault(DataFault, TemporaryError):
    """The same command gets past it."""


class LastingDataFault(DataFault, InputError):
    """The user has to restore a file."""


def _sum_of(block: Any) -> int:
    return xxhash.xxh3_64_intdigest(block) & 0xFFFFFFFF


def _sweep(path: Path) -> tuple[str, bytes]:
    """The file's checksum, and its table: its size, and then a short checksum of each block."""
    whole, sums, size = new_checksum(), bytearray(), 0
    with path.open("rb") as file:
        while content := memoryview(file.read(_SWEEP_BYTES)):
            signals.leave_if_stopped()
            whole.update(content)
            for start in range(0, len(content), BLOCK_BYTES):
                sums += _sum_of(content[start : start + BLOCK_BYTES]).to_bytes(4, "little")
            size += len(content)
    return whole.hexdigest(), size.to_bytes(8, "little") + sums


def _table_path(checksum: str) -> Path:
    return memo_path("blocks", [checksum, BLOCK_BYTES])


def checksum_with_blocks(path: Path) -> str:
    """Keeps the table of its blocks too, which spares a `CheckedFile` a second sweep."""
    checksum, table = _sweep(path)
    keep(_table_path(checksum), table)
    return checksum


class CheckedFile:
    """`fault` is told how the file differs from the one with that checksum, and gives the error to raise."""

    def __init__(self, path: Path, checksum: str, fault: Callable[[str], Exception]) -> None:
        self.path, self._checksum, self._fault = path, checksum, fault
        self._descriptor: int | None = None

    def hold_open(self) -> None:
        """So that it may be deleted meanwhile. Shards are not held, since a process may open only so many files."""
        self._descriptor = os.open(self.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    @cached_property
    def _table(self) -> tuple[int, NDArray[np.uint32]]:
        def find() -> bytes:
            checksum, table = _sweep(self.path)
            if checksum != self._checksum:
                raise self._fault("it does not match its checksum")
            return table

        table = recall_or_find(_table_path(self._checksum), find)
        assert table is not None
        return int.from_bytes(table[:8], "little"), np.frombuffer(table, "<u4", offset=8)

    def mapped(self) -> NDArray[np.uint8]:
        """Not yet checked. Each reading maps the file anew, so that the pages that it touched leave with it."""
        try:
            descriptor = os.open(self.path, os.O_RDONLY) if self._descriptor is None else os.dup(self._descriptor)
            try:
                size, expected = os.fstat(descriptor).st_size, self._table[0]
                if size != expected:
                    raise self._fault(f"it has {size:,} bytes, and had {expected:,}")
                return np.frombuffer(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ), np.uint8)
            finally:
                os.close(descriptor)
        except OSError as error:
            kind = PassingDataFault if error.errno in OUTAGES else LastingDataFault
            cause = f"Cannot read {self.path}: {error.strerror or error}."
            raise kind(cause, "Run the same command again once the file can be read.") from None

    def check(self, content: NDArray[np.uint8], blocks: Iterable[int]) -> None:
        for block in blocks:
            start, stop = block * BLOCK_BYTES, min((block + 1) * BLOCK_BYTES, len(content))
            if _sum_of(content[start:stop]) != self._table[1][block]:
                raise self._fault(f"its bytes {start:,} to {stop - 1:,} do not match their checksum")


class CheckedArray:
    """`count` numbers from byte `offset` of a file on. It takes an index, a slice, or an array of indices."""

    def __init__(self, file: CheckedFile, dtype: str, count: int, offset: int = 0) -> None:
        self._file, self.dtype, self._count, self._offset = file, np.dtype(dtype), count, offset

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            start, stop, step = key.indices(self._count)
            assert step == 1
            return self._view(start, stop).copy()
        if isinstance(key, np.ndarray):
            return self._gathered(key.ravel()).reshape(key.shape)
        index = range(self._count)[key]
        return self._view(index, index + 1)[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return self._view(0, self._count)

    def searchsorted(self, value: int) -> int:
        """A search ends between two neighbours. If those are sound, no damage elsewhere can have misled it."""
        content = self._file.mapped()
        place = int(self._numbers(content).searchsorted(self.dtype.type(value)))
        self._file.check(content, {self._block_of(near) for near in (place - 1, place) if 0 <= near < self._count})
        return place

    def _numbers(self, content: NDArray[np.uint8]) -> NDArray[Any]:
        return content[self._offset : self._offset + self._count * self.dtype.itemsize].view(self.dtype)

    def _block_of(self, index: Any) -> Any:
        return (self._offset + index * self.dtype.itemsize) // BLOCK_BYTES

    def _view(self, start: int, stop: int) -> NDArray[Any]:
        content = self._file.mapped()
        if start < stop:
            self._file.check(content, range(self._block_of(start), self._block_of(stop - 1) + 1))
        return self._numbers(content)[start:stop]

    def _gathered(self, indices: NDArray[np.int64]) -> NDArray[Any]:
        values = np.empty(len(indices), self.dtype)
        for places in grouped(indices * self.dtype.itemsize // _WINDOW_BYTES):
            content = self._file.mapped()
            self._file.check(content, np.unique(self._block_of(indices[places])).tolist())
            values[places] = self._numbers(content)[indices[places]]
        return values


def grouped(keys: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """The places of each key."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else []
