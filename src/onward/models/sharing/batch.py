"""Micro-batches whose common prefixes are computed once. A task sees its examples as they are, and no difference."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

from onward.engine.microbatch import MicroBatchPlan
from onward.models.collate import Batch, PackedBatch, send
from onward.models.sharing.carried import CarriedPrefix, PrefixGradients
from onward.models.sharing.split import RankBatch
from onward.models.sharing.trie import ExampleTrie


class Forest(NamedTuple):
    """What the fast path computes for a batch."""

    input_ids: torch.Tensor
    position_ids: torch.Tensor
    predictors: torch.Tensor  # in the order of the batch's targets, several of which may have the same
    lengths: tuple[int, ...]
    parents: tuple[int | None, ...]
    prefix: CarriedPrefix | None = None  # the first segments, where other micro-batches have them too
    closes: bool = False  # whether this is the last of them
    ends: tuple[int, ...] = ()  # the place of the last token of each of the batch's segments

    @property
    def prefix_ends(self) -> tuple[int, ...]:
        """Where the carried prefix's segments end, which is the same in all of its micro-batches."""
        return tuple(end for end in itertools.accumulate(self.lengths) if self.prefix and end <= self.prefix.tokens)


@dataclass(frozen=True, kw_only=True)
class SharedBatch(PackedBatch):
    forest: Forest

    def to(self, device: torch.device) -> Self:
        moved = (send(part, device) if isinstance(part, torch.Tensor) else part for part in self.forest)
        return dataclasses.replace(super().to(device), forest=Forest._make(moved))


def forest_of(batch: PackedBatch) -> Forest:
    if isinstance(batch, SharedBatch):
        return batch.forest
    tensors = batch.input_ids, batch.position_ids, batch.predictors
    return Forest(*tensors, batch.segment_lengths, batch.parents, ends=tuple(_last_tokens(batch)))


def _last_tokens(batch: PackedBatch) -> list[int]:
    return [stop - 1 for stop in itertools.accumulate(batch.segment_lengths)]


def spared_tokens(batch: Batch) -> int:
    """Of the examples' tokens, those that this micro-batch does not compute."""
    if not isinstance(batch, SharedBatch):
        return 0
    forest = batch.forest
    return batch.tokens - sum(forest.lengths) + (forest.prefix.tokens if forest.prefix and not forest.closes else 0)


class SharedStep:
    """One rank's view of a step that is divided by its prefixes."""

    def __init__(self, trie: ExampleTrie, split: list[list[RankBatch]], rank: int, gradients: PrefixGradients) -> None:
        self._trie = trie
        columns = [[group.places for group in groups] for groups in split]
        self.plan: MicroBatchPlan = [[own or [] for own in row] for row in itertools.zip_longest(*columns)]
        self._carrying: dict[tuple[int, ...], tuple[CarriedPrefix, bool]] = {}
        prefix = None
        for group in split[rank]:
            if group.carried:
                prefix = prefix or CarriedPrefix(group.carried, gradients)
                self._carrying[tuple(group.places)] = prefix, group.closes
                prefix = None if group.closes else prefix

    def shared(self, batch: PackedBatch, places: Sequence[int]) -> PackedBatch:
        """`batch` has the examples at these places."""
        prefix, closes = self._carrying.get(tuple(places), (None, False))
        merged = self._trie.merged(places, prefix.tokens if prefix else 0)
        if not prefix and len(merged.input_ids) >= batch.tokens:
            return batch
        ids, positions, where = map(torch.tensor, (merged.input_ids, merged.positions, merged.places))
        ends = tuple(merged.places[_last_tokens(batch)].tolist())
        forest = Forest(ids, positions, where[batch.predictors], merged.lengths, merged.parents, prefix, closes, ends)
        return SharedBatch(**vars(batch), forest=forest)
