"""Where a micro-batch's segments lie, in the forms that the attention kernels want. All blocks share one."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from onward.engine.examples import paths_of, starts_of
from onward.models.collate import send


def _rounded_up(length: int) -> int:
    """Few distinct shapes: segments of like length share one product, and oneDNN builds a kernel for each shape."""
    if length <= 64:
        step = 8
    elif length <= 256:
        step = 16
    else:
        step = 64
    return -(-length // step) * step


class Group(NamedTuple):
    """Segments whose attention has one shape."""

    rows: int  # segments times key heads
    queries: int  # in each row, with the padding
    keys: int  # the ancestors' tokens, and then as many as there are queries


@dataclass(frozen=True)
class Reordering:
    """From rows of (token, key head) to rows of (group, segment, key head, place in the segment), and back.

    A segment is padded on the right to its group's length, where causal attention never lets a real token look.
    """

    to_groups: torch.Tensor
    to_tokens: torch.Tensor
    padding: torch.Tensor


class _Reorder(torch.autograd.Function):
    """`index_select` whose backward pass is another, rather than a slow sum into zeros."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, there: torch.Tensor, back: torch.Tensor, unused: Any) -> torch.Tensor:
        ctx.back, ctx.unused = back, unused
        return rows.index_select(0, there)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        rows = gradient.index_select(0, ctx.back)
        return rows if ctx.unused is None else rows.index_fill_(0, ctx.unused, 0), None, None, None


def reorder(rows: torch.Tensor, there: torch.Tensor, back: torch.Tensor, unused: Any = None) -> torch.Tensor:
    moved: torch.Tensor = _Reorder.apply(rows, there, back, unused) if torch.is_grad_enabled() else rows[there]
    return moved


class Grouping(NamedTuple):
    groups: list[Group]
    queries: Reordering
    keys: Reordering


@dataclass(frozen=True)
class Layout:
    """A segment's queries are its own tokens. Its keys are those of its ancestors, and then its own."""

    lengths: tuple[int, ...]
    parents: tuple[int | None, ...]
    device: torch.device
    # For a carried prefix: what a layer's keys and values pass through, and how many of the rows that this puts
    # before them each segment without a parent sees.
    with_prefix: Callable[[str, torch.Tensor], torch.Tensor] | None = None
    prepended: int = 0
    inherited: Mapping[int, int] = field(default_factory=dict)
    prefix_ends: tuple[int, ...] = ()  # of its segments, where it is among the tokens. States are handed on there.
    derived: dict[object, Any] = field(default_factory=dict)  # what layers of other kinds have worked out from this
    masks: dict[tuple[object, ...], torch.Tensor] = field(default_factory=dict)
    _groupings: dict[int, Grouping] = field(default_factory=dict)

    @functools.cached_property
    def key_lengths(self) -> tuple[int, ...]:
        return tuple(sum(stop - start for start, stop in ranges) for ranges in self._key_ranges)

    @functools.cached_property
    def _key_ranges(self) -> list[list[tuple[int, int]]]:
        starts = [self.prepended + start for start in starts_of(self.lengths)]
        return [
            [(0, self.inherited.get(path[0], 0)), *((starts[segment], starts[segment + 1]) for segment in path)]
            for path in paths_of(self.parents)
        ]

    @functools.cached_property
    def _padded_shapes(self) -> list[tuple[int, int]]:
        """Each segment's numbers of queries and of keys, with the padding of its group."""
        pairs = zip(self.lengths, self.key_lengths, strict=True)
        return [(_rounded_up(length), key_length - length + _rounded_up(length)) for length, key_length in pairs]

    @functools.cached_property
    def most_padded_keys(self) -> int:
        return max(keys for _, keys in self._padded_shapes)

    @functools.cached_property
    def key_tokens(self) -> torch.Tensor | None:
        """The tokens whose keys the segments see, end to end. None where each sees only its own."""
        if self.key_lengths == self.lengths:
            return None
        tokens = np.concatenate([np.arange(start, stop) for ranges in self._key_ranges for start, stop in ranges])
        return send(torch.tensor(tokens), self.device)

    @functools.cached_property
    def query_offsets(self) -> torch.Tensor:
        return send(torch.tensor(starts_of(self.lengths), dtype=torch.int32), self.device)

    @functools.cached_property
    def key_offsets(self) -> torch.Tensor:
        if self.key_lengths == self.lengths:
            return self.query_offsets
        return send(torch.tensor(starts_of(self.key_lengths), dtype=torch.int32), self.device)

    def grouping(self, key_heads: int) -> Grouping:
        if key_heads not in self._groupings:
            self._groupings[key_heads] = self._group(key_heads)
        return self._groupings[key_heads]

    def _group(self, key_heads: int) -> Grouping:
        members: dict[tuple[int, int], list[int]] = defaultdict(list)
        for segment, shape in enumerate(self._padded_shapes):
            members[shape].append(segment)
        groups = [Group(len(segments) * key_heads, *shape) for shape, segments in members.items()]
        segments = list(members.values())
        queries = self._reordering(self.lengths, segments, [group.queries for group in groups], key_heads)
        if self.key_lengths == self.lengths:
            return Grouping(groups, queries, queries)
        keys = self._reordering(self.key_lengths, segments, [group.keys for group in groups], key_heads)
        return Grouping(groups, queries, keys)

    def _reordering(
        self, lengths: Sequence[int], groups: list[list[int]], padded_lengths: list[int], key_heads: int
    ) -> Reordering:
        every_start, every_length = np.array(starts_of(lengths)), np.array(lengths)
        rows, real = [], []
        for segments, padded in zip(groups, padded_lengths, strict=True):
            start, length = every_start[segments, None, None], every_length[segments, None, None]
            places = np.arange(padded)
            rows.append((start + np.minimum(places, length - 1)) * key_heads + np.arange(key_heads)[:, None])
            real.append(np.broadcast_to(places < length, rows[-1].shape))
        to_groups, is_real = np.concatenate(rows, axis=None), np.concatenate(real, axis=None)
        to_tokens = np.empty(sum(lengths) * key_heads, dtype=np.int64)
        to_tokens[to_groups[is_real]] = np.flatnonzero(is_real)
        indices = (to_groups, to_tokens, np.flatnonzero(~is_real))
        return Reordering(*(send(torch.tensor(index), self.device) for index in indices))
