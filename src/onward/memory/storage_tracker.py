"""Keeps count of the storages alive on one device, without keeping any of them alive."""

import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

KINDS = ("weights", "masters", "gradients", "optimizer", "activations", "other")


class AllocationSite(NamedTuple):
    step: int
    phase: str
    module: str
    operation: str


@dataclass(eq=False, slots=True)
class Block:
    """One storage. Its kind may be learnt late, as for optimizer state, and then holds for all its life."""

    kind: str
    origin: AllocationSite
    shape: tuple[int, ...]
    dtype: torch.dtype
    born: int  # the tracker's count of changes at that time
    name: str = ""
    is_named: bool = False
    size: int = 0


class StorageTracker:
    def __init__(self, device: torch.device, *, keep_changes: bool) -> None:
        self.device, self.live_bytes, self.peak_bytes = device, 0, 0
        self.peak_place = AllocationSite(0, "", "", "")
        self.count = 0  # of changes
        self._changes: list[tuple[Block, int]] | None = [] if keep_changes else None
        self._blocks: dict[int, Block] = {}
        self._watchers: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        # A storage may die on any thread and within any line here, so its death is only queued.
        self._dead: deque[int] = deque()
        self._peak_count = 0
        self._size_at_peak: dict[Block, int] = {}  # of the blocks that have changed since

    def see(self, tensor: torch.Tensor, kind: str, place: AllocationSite) -> Block | None:
        """Count a tensor's storage, as of this kind if it is new. None if it is on another device."""
        storage = tensor.untyped_storage()
        self.settle()
        key = id(storage)  # torch keeps one Python object for a storage as long as that lives
        block = self._blocks.get(key)
        if block is None:
            if storage.device.type != self.device.type or self.device.index not in (None, storage.device.index):
                return None
            block = self._blocks[key] = Block(kind, place, tuple(tensor.shape), tensor.dtype, self.count)
            dead = self._dead
            self._watchers[key] = weakref.ref(storage, lambda _: dead.append(key))
        self._set_size(block, storage.nbytes(), place)
        return block

    def resized(self, storage: torch.UntypedStorage, place: AllocationSite) -> bool:
        self.settle()
        if block := self._blocks.get(id(storage)):
            self._set_size(block, storage.nbytes(), place)
        return block is not None

    def settle(self) -> None:
        while self._dead:
            key = self._dead.popleft()
            del self._watchers[key]
            self._set_size(self._blocks.pop(key), 0, self.peak_place)

    def close(self) -> None:
        self.settle()
        self._watchers.clear()
        self._dead.clear()

    def _set_size(self, block: Block, size: int, place: AllocationSite) -> None:
        if size == block.size:
            return
        if block.born < self._peak_count:
            self._size_at_peak.setdefault(block, block.size)
        if self._changes is not None:
            self._changes.append((block, size - block.size))
        self.live_bytes += size - block.size
        block.size = size
        self.count += 1
        if self.live_bytes > self.peak_bytes:
            self.peak_bytes, self.peak_place, self._peak_count = self.live_bytes, place, self.count
            self._size_at_peak.clear()

    def at_peak(self) -> dict[Block, int]:
        """The blocks alive at the peak, with the size that each had."""
        sizes = {block: block.size for block in self._blocks.values() if block.born < self._peak_count}
        return {block: size for block, size in (sizes | self._size_at_peak).items() if size}

    def replay(self, counts: Sequence[int]) -> NDArray[np.int64]:
        """Live bytes after each of these counts of changes, with a column for each kind."""
        assert self._changes is not None
        growths = np.zeros((len(self._changes) + 1, len(KINDS)), np.int64)
        for row, (block, growth) in enumerate(self._changes, start=1):
            growths[row, KINDS.index(block.kind)] = growth
        return growths.cumsum(axis=0)[list(counts)]
