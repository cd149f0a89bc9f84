"""Causal attention in fp32 on a CPU, for documents of a few hundred tokens: only the blocks below the diagonal.

At these lengths the fused kernel computes the whole square, and its scores twice. Here no document is padded or moved.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

BLOCK_LENGTH = 96  # queries at a time


def _blocks(lengths: tuple[int, ...]) -> Iterator[tuple[slice, slice]]:
    """The tokens of a block's queries, and those of the keys that they see."""
    for start, length in zip(itertools.accumulate(lengths, initial=0), lengths, strict=False):
        count = -(-length // BLOCK_LENGTH)
        for first, stop in itertools.pairwise(start + length * number // count for number in range(count + 1)):
            yield slice(first, stop), slice(start, stop)


def _by_key_head(heads: torch.Tensor, key_heads: int) -> torch.Tensor:
    """A view of (tokens, heads, size) as (key heads, tokens, heads that share one, size)."""
    return torch.unflatten(heads, 1, (key_heads, -1)).transpose(0, 1)


class Triangle(torch.autograd.Function):
    """On (tokens, heads, size)."""

    @staticmethod
    def forward(
        ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, lengths: tuple[int, ...], scale: float
    ) -> torch.Tensor:
        mask = query.new_full((BLOCK_LENGTH, BLOCK_LENGTH), -torch.inf).triu_(1)[:, None]
        output, k, v = query.new_empty(query.shape), key.transpose(0, 1), value.transpose(0, 1)
        places, kept = _by_key_head(output, len(k)), []
        q = torch.mul(_by_key_head(query, len(k)), scale, out=query.new_empty(places.shape))
        for queries, keys in _blocks(lengths):
            scores, own = torch.bmm(q[:, queries].flatten(1, 2), k[:, keys].mT), queries.stop - queries.start
            scores.unflatten(1, (own, -1))[..., -own:].add_(mask[:own, :, :own])
            kept.append(scores.softmax(-1))
            places[:, queries] = torch.bmm(kept[-1], v[:, keys]).unflatten(1, (own, -1))
        ctx.save_for_backward(q, k, v, *kept)
        ctx.lengths, ctx.scale = lengths, scale
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        q, k, v, *kept = ctx.saved_tensors
        for_query, for_k, for_v = gradient.new_empty(gradient.shape), torch.zeros_like(k), torch.zeros_like(v)
        places, gradient = _by_key_head(for_query, len(k)), _by_key_head(gradient, len(k)).contiguous()
        for (queries, keys), weights in zip(_blocks(ctx.lengths), kept, strict=True):
            rows, place = gradient[:, queries].flatten(1, 2), places[:, queries]
            for_scores = torch._softmax_backward_data(torch.bmm(rows, v[:, keys].mT), weights, -1, weights.dtype)
            for_v[:, keys].add_(torch.bmm(weights.mT, rows))
            for_k[:, keys].add_(torch.bmm(for_scores.mT, q[:, queries].flatten(1, 2)))
            torch.mul(torch.bmm(for_scores, k[:, keys]).view(place.shape), ctx.scale, out=place)
        return for_query, for_k.transpose(0, 1), for_v.transpose(0, 1), None, None
