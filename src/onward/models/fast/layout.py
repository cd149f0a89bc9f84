"""Where a pass's documents lie, in the forms that the attention kernels want. Made once a pass, for all blocks."""

import functools
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import torch

from onward.models.batches import send


def _rounded_up(length: int) -> int:
    """Few distinct shapes: documents of like length share one product, and oneDNN builds a kernel for each shape."""
    step = 8 if length <= 64 else 16 if length <= 256 else 64
    return -(-length // step) * step


@dataclass(frozen=True)
class Grouping:
    """Rows of (token, key head), reordered to (group, document, key head, place in the document).

    A document is padded on the right to its group's length, where causal attention never lets a real token look.
    """

    groups: tuple[tuple[int, int], ...]  # documents times key heads, and their padded length
    to_groups: torch.Tensor
    to_tokens: torch.Tensor
    padding: torch.Tensor


@dataclass(frozen=True)
class Layout:
    lengths: tuple[int, ...]
    device: torch.device
    _groupings: dict[int, Grouping] = field(default_factory=dict)
    masks: dict[tuple[object, ...], torch.Tensor] = field(default_factory=dict)

    @functools.cached_property
    def boundaries(self) -> torch.Tensor:
        return send(torch.tensor(np.cumsum([0, *self.lengths]), dtype=torch.int32), self.device)

    def grouping(self, key_heads: int) -> Grouping:
        if key_heads not in self._groupings:
            self._groupings[key_heads] = self._group(key_heads)
        return self._groupings[key_heads]

    def _group(self, key_heads: int) -> Grouping:
        documents = defaultdict(list)
        for start, length in zip(np.cumsum([0, *self.lengths]).tolist(), self.lengths, strict=False):
            documents[_rounded_up(length)].append((start, length))
        groups, rows, real = [], [], []
        for padded, spans in documents.items():
            starts, lengths = np.array(spans).T[:, :, None, None]
            places = np.arange(padded)
            rows.append((starts + np.minimum(places, lengths - 1)) * key_heads + np.arange(key_heads)[:, None])
            real.append(np.broadcast_to(places < lengths, rows[-1].shape))
            groups.append((len(spans) * key_heads, padded))
        to_groups, is_real = np.concatenate(rows, axis=None), np.concatenate(real, axis=None)
        to_tokens = np.empty(sum(self.lengths) * key_heads, dtype=np.int64)
        to_tokens[to_groups[is_real]] = np.flatnonzero(is_real)
        indices = (to_groups, to_tokens, np.flatnonzero(~is_real))
        return Grouping(tuple(groups), *(send(torch.tensor(index), self.device) for index in indices))
