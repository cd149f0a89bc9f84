"""Examples as tensors. All that depends on their lengths is worked out here, on the host."""

import bisect
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch

from onward.engine.examples import IGNORED, Example, starts_of


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From pinned memory, a copy to a GPU does not wait for the work queued before it."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


@dataclass(frozen=True, kw_only=True)
class Batch:
    input_ids: torch.Tensor
    targets: torch.Tensor
    tokens: int  # real ones, never padding
    segment_lengths: tuple[int, ...]
    extras: tuple[Mapping[str, Any], ...]  # of each example
    divisors: Mapping[str, float] = field(default_factory=dict)  # the task's, counted over the whole step

    @property
    def target_count(self) -> int:
        return len(self.targets)

    def to(self, device: torch.device) -> Self:
        tensors = {name: send(value, device) for name, value in vars(self).items() if isinstance(value, torch.Tensor)}
        return dataclasses.replace(self, **tensors)  # type: ignore[arg-type]

    def column(self, name: str) -> torch.Tensor:
        """The examples' `extras` of that name, as one fp32 tensor with a row for each."""
        values = np.array([extras[name] for extras in self.extras], dtype=np.float32)
        return send(torch.tensor(values), self.targets.device)

    def per_target(self, name: str) -> torch.Tensor:
        """For `extras` that have a value for each of the example's targets."""
        values = np.concatenate([extras[name] for extras in self.extras], dtype=np.float32)
        return send(torch.tensor(values), self.targets.device)


@dataclass(frozen=True, kw_only=True)
class PackedBatch(Batch):
    """The segments of all examples end to end, as one forest. A token's position is its depth."""

    position_ids: torch.Tensor
    predictors: torch.Tensor  # for each target, the place of the token before it on its path
    parents: tuple[int | None, ...]
    segment_targets: tuple[int, ...]  # how many targets each segment has
    example_segments: tuple[int, ...]  # how many segments each example has
    sources: tuple[str, ...] = ()  # of each example, in a step of a mix

    def sum_by_segment(self, values: torch.Tensor) -> torch.Tensor:
        """From one value for each target to one for each segment."""
        return torch.stack([part.sum() for part in values.split(self.segment_targets)])

    def for_targets(self, flags: Sequence[bool]) -> torch.Tensor:
        """From one flag for each segment to one for each target."""
        return send(torch.tensor(np.repeat(flags, self.segment_targets)), self.targets.device)

    def sum_by_source(self, values: torch.Tensor) -> dict[str, tuple[torch.Tensor, int]]:
        """From one value for each target to each source's sum and count, in the same few kernels for any batch."""
        names = list(dict.fromkeys(self.sources))
        owners = np.repeat([names.index(name) for name in self.sources], self.example_segments)
        is_own = np.repeat(owners, self.segment_targets) == np.arange(len(names))[:, None]
        sums = torch.where(send(torch.tensor(is_own), values.device), values, 0).sum(1)
        return dict(zip(names, zip(sums, is_own.sum(1).tolist(), strict=True), strict=True))

    def sum_by_example(self, values: torch.Tensor) -> torch.Tensor:
        return torch.stack([part.sum() for part in self.sum_by_segment(values).split(self.example_segments)])

    def parts(self, *, by_document: bool) -> list["PackedBatch"]:
        """A batch for each example, or for each document where no segment has a parent. Each has a target."""
        first_segments = starts_of(self.example_segments)
        if by_document and not any(parent is not None for parent in self.parents):
            edges = list(range(len(self.parents) + 1))
        else:
            edges = first_segments
        starts, first_targets, parts = starts_of(self.segment_lengths), starts_of(self.segment_targets), []
        for first, stop in itertools.pairwise(edges):
            tokens, targets = slice(starts[first], starts[stop]), slice(first_targets[first], first_targets[stop])
            if targets.stop == targets.start:
                continue
            example = bisect.bisect_right(first_segments, first) - 1
            part = dataclasses.replace(
                self,
                input_ids=self.input_ids[tokens],
                targets=self.targets[targets],
                tokens=tokens.stop - tokens.start,
                extras=(self.extras[example],),
                sources=self.sources[example : example + 1],
                position_ids=self.position_ids[tokens],
                predictors=self.predictors[targets] - tokens.start,
                segment_lengths=self.segment_lengths[first:stop],
                parents=tuple(None if parent is None else parent - first for parent in self.parents[first:stop]),
                segment_targets=self.segment_targets[first:stop],
                example_segments=(stop - first,),
            )
            parts.append(part)
        return parts


def joined(batches: Sequence[PackedBatch]) -> PackedBatch:
    """Parts of one batch, end to end."""
    if len(batches) == 1:
        return batches[0]
    starts = starts_of([batch.tokens for batch in batches])[:-1]
    first_segments = starts_of([len(batch.parents) for batch in batches])[:-1]
    tensors = {
        name: torch.cat([getattr(batch, name) for batch in batches])
        for name in ("input_ids", "targets", "position_ids")
    }
    tuples = {
        name: tuple(item for batch in batches for item in getattr(batch, name))
        for name in ("extras", "sources", "segment_lengths", "segment_targets", "example_segments")
    }
    return dataclasses.replace(
        batches[0],
        **tensors | tuples,  # type: ignore[arg-type]
        tokens=sum(batch.tokens for batch in batches),
        predictors=torch.cat([batch.predictors + start for batch, start in zip(batches, starts, strict=True)]),
        parents=tuple(
            None if parent is None else parent + first
            for batch, first in zip(batches, first_segments, strict=True)
            for parent in batch.parents
        ),
    )


def _check_forest(example: Example) -> None:
    """Tasks make examples too. With any of these faults, a target would be predicted from another document's token."""
    lengths = example.segment_lengths
    parents = example.parents or [None] * len(lengths)
    if not sum(lengths) == len(example.input_ids) == len(example.labels) or len(parents) != len(lengths):
        raise ValueError("An example's input_ids, labels, segment_lengths and parents do not agree in length.")
    for segment, (start, length, parent) in enumerate(zip(starts_of(lengths), lengths, parents, strict=False)):
        if length < 1:
            raise ValueError(f"Segment {segment} of an example is empty.")
        if parent is None and example.labels[start] != IGNORED:
            raise ValueError(f"Segment {segment} of an example has no parent, so its first token cannot be a target.")
        if parent is not None and not 0 <= parent < segment:
            raise ValueError(f"The parent of segment {segment} of an example is not an earlier segment.")


def pack(examples: Sequence[Example]) -> PackedBatch:
    lengths: list[int] = []
    parents: list[int | None] = []
    for example in examples:
        _check_forest(example)
        own_parents = example.parents or [None] * len(example.segment_lengths)
        parents += [None if parent is None else parent + len(lengths) for parent in own_parents]
        lengths += example.segment_lengths
    starts = starts_of(lengths)
    positions, previous = np.empty(starts[-1], dtype=np.int64), np.arange(starts[-1]) - 1
    for segment, parent in enumerate(parents):
        start, depth = starts[segment], 0
        if parent is not None:
            previous[start] = starts[parent + 1] - 1
            depth = positions[previous[start]] + 1
        positions[start : starts[segment + 1]] = np.arange(depth, depth + lengths[segment])
    labels = np.concatenate([example.labels for example in examples])
    places = np.flatnonzero(labels != IGNORED)
    return PackedBatch(
        input_ids=torch.tensor(np.concatenate([example.input_ids for example in examples]), dtype=torch.int64),
        targets=torch.tensor(labels[places], dtype=torch.int64),
        tokens=starts[-1],
        extras=tuple(example.extras for example in examples),
        position_ids=torch.tensor(positions),
        predictors=torch.tensor(previous[places], dtype=torch.int64),
        segment_lengths=tuple(lengths),
        parents=tuple(parents),
        segment_targets=tuple(np.diff(np.searchsorted(places, starts)).tolist()),
        example_segments=tuple(len(example.segment_lengths) for example in examples),
    )


@dataclass(frozen=True, kw_only=True)
class PaddedBatch(Batch):
    """One row a document, padded on the right. A classifier's example is one document, with a class."""

    attention_mask: torch.Tensor
    token_type_ids: torch.Tensor | None


def pad(examples: Sequence[Example], pad_token_id: int) -> PaddedBatch:
    lengths = np.array([length for example in examples for length in example.segment_lengths])
    mask = np.arange(lengths.max()) < lengths[:, None]
    input_ids = np.full(mask.shape, pad_token_id, dtype=np.int64)
    input_ids[mask] = np.concatenate([example.input_ids for example in examples])
    types = np.zeros_like(input_ids)
    types[mask] = np.concatenate(
        [np.zeros_like(one.input_ids) if one.token_type_ids is None else one.token_type_ids for one in examples]
    )
    labels = np.concatenate([example.labels for example in examples])
    return PaddedBatch(
        input_ids=torch.tensor(input_ids),
        targets=torch.tensor(labels[labels != IGNORED], dtype=torch.int64),
        tokens=int(lengths.sum()),
        segment_lengths=tuple(lengths.tolist()),
        extras=tuple(example.extras for example in examples),
        attention_mask=torch.tensor(mask, dtype=torch.int64),
        token_type_ids=torch.tensor(types) if types.any() else None,
    )
