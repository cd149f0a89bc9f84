"""How a step's examples are divided into micro-batches. Every rank computes the whole split, and takes its column."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

# [micro-batch][rank] -> places in the step's list of examples. A rank with nothing to do has an empty list.
MicroBatchPlan = list[list[list[int]]]


class BatchSplitter(Protocol):
    def __call__(self, lengths: Sequence[int], ranks: int) -> MicroBatchPlan:
        """`lengths` has the tokens of each of the step's examples."""


@dataclass(frozen=True)
class ByExamples:
    most: int | None  # None: one micro-batch a step

    def __call__(self, lengths: Sequence[int], ranks: int) -> MicroBatchPlan:
        size = self.most or math.ceil(len(lengths) / ranks)
        groups = [list(range(start, min(start + size, len(lengths)))) for start in range(0, len(lengths), size)]
        return _deal(groups, ranks)


@dataclass(frozen=True)
class ByTokens:
    """The fewest micro-batches of at most `most` tokens, evenly filled, so that no rank waits and none is tiny."""

    most: int

    def __call__(self, lengths: Sequence[int], ranks: int) -> MicroBatchPlan:
        count = math.ceil(sum(min(length, self.most) for length in lengths) / self.most / ranks)
        while True:
            groups = _fill_evenly(lengths, count * ranks)
            if all(tokens <= self.most or len(places) == 1 for tokens, places in groups):
                return _deal([sorted(places) for _, places in groups], ranks)
            count += math.ceil(count / 16)


@dataclass(frozen=True)
class ByPaddedTokens:
    """For batches that are padded to their longest example: those of like length go together."""

    most: int

    def __call__(self, lengths: Sequence[int], ranks: int) -> MicroBatchPlan:
        waiting = sorted(range(len(lengths)), key=lambda place: -lengths[place])
        groups = []
        while waiting:
            count = min(max(1, self.most // lengths[waiting[0]]), math.ceil(len(lengths) / ranks))
            groups.append(waiting[:count])
            waiting = waiting[count:]
        return _deal(groups, ranks)


def _fill_evenly(lengths: Sequence[int], count: int) -> list[tuple[int, list[int]]]:
    """Longest first, each into the emptiest group. The fullest group comes first."""
    groups: list[tuple[int, int, list[int]]] = [(0, number, []) for number in range(count)]
    for place in sorted(range(len(lengths)), key=lambda place: -lengths[place]):
        tokens, number, places = groups[0]
        places.append(place)
        heapq.heapreplace(groups, (tokens + lengths[place], number, places))
    return [(tokens, places) for tokens, _, places in sorted(groups, reverse=True) if places]


def _deal(groups: list[list[int]], ranks: int) -> MicroBatchPlan:
    groups = groups + [[] for _ in range(-len(groups) % ranks)]
    return [groups[start : start + ranks] for start in range(0, len(groups), ranks)]


def without(plan: MicroBatchPlan, done: set[int]) -> MicroBatchPlan:
    """What is left of a step. No example repeats, even where the split has changed."""
    left = [[[place for place in group if place not in done] for group in groups] for groups in plan]
    return [groups for groups in left if any(groups)]
