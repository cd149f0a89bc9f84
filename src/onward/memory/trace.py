"""A finished trace of live tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from onward.memory.storage_tracker import KINDS, AllocationSite


class LiveTensor(NamedTuple):
    size: int  # of its storage, in bytes
    kind: str
    name: str  # of the weight that it is or belongs to
    shape: tuple[int, ...]
    dtype: str
    origin: AllocationSite


@dataclass(frozen=True)
class MemoryTrace:
    places: Sequence[AllocationSite]  # the start, and then each operation
    by_kind: NDArray[np.int64]  # live bytes: a row for each place, a column for each of KINDS
    samples: Sequence[int]  # live bytes wherever a micro-batch enters or leaves a module
    peak_place: AllocationSite
    at_peak: Sequence[LiveTensor]  # the largest first

    @property
    def peak_bytes(self) -> int:
        return sum(tensor.size for tensor in self.at_peak)

    @property
    def peak_by_kind(self) -> dict[str, int]:
        return {kind: sum(tensor.size for tensor in self.at_peak if tensor.kind == kind) for kind in KINDS}

    @property
    def peak_by_phase(self) -> dict[tuple[int, str], int]:
        """By step and phase, in the order in which they came."""
        peaks: dict[tuple[int, str], int] = {}
        for place, live in zip(self.places, self.by_kind.sum(axis=1).tolist(), strict=True):
            peaks[place.step, place.phase] = max(live, peaks.get((place.step, place.phase), 0))
        return peaks


def in_words(place: AllocationSite) -> str:
    if place.phase == "start":
        return "the start"
    what = " in ".join(filter(None, (place.operation and f"the operation `{place.operation}`", place.module)))
    return ", ".join(filter(None, (f"step {place.step}", place.phase, what)))
