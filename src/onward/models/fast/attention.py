"""Causal attention for each document alone, in memory that grows with its length and not with the square."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from onward.models.fast.layout import Layout
from onward.models.fast.triangle import Triangle

NAME = "onward_documents"

WHOLE_LENGTH = 512  # up to here, a document's probabilities are kept for the backward pass
BLOCK_LENGTH = 128  # queries at a time in a longer one, whose probabilities are computed again
SHORT_LENGTH = 48  # up to here, batched products over many documents beat every other way on a CPU


@dataclass(frozen=True)
class Variant:
    scale: float
    window: int | None = None
    cap: float | None = None
    dropout: float = 0.0


def attend_documents(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    *,
    layout: Layout,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """In transformers' attention interface: (1, heads, tokens, size) in, and (1, tokens, heads, size) out."""
    variant = Variant(scaling or query.shape[-1] ** -0.5, sliding_window, softcap, dropout)
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    if varlen_is_eligible(query, variant):
        output = attend_varlen(query, key, value, layout, variant)
    elif _triangles_suit(query, layout, variant):
        output = Triangle.apply(query, key, value, layout.lengths, variant.scale)
    else:
        output = _attend_groups(query, key, value, layout, variant)
    return output.unsqueeze(0), None


AttentionInterface.register(NAME, attend_documents)


def varlen_is_eligible(query: torch.Tensor, variant: Variant) -> bool:
    size = query.shape[-1]
    return (
        query.device.type == "cuda"
        and query.dtype in (torch.bfloat16, torch.float16)
        and size <= 256
        and size % 8 == 0
        and not variant.dropout
        and not variant.cap
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


def attend_varlen(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: Layout, variant: Variant
) -> torch.Tensor:
    from torch.nn.attention import varlen

    options: dict[str, Any] = {"scale": variant.scale, "window_size": ((variant.window or 0) - 1, 0)}
    if (shared := query.shape[1] // key.shape[1]) > 1:
        if "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters:  # from torch 2.12
            options["enable_gqa"] = True
        else:
            key, value = (tensor[:, :, None].expand(-1, -1, shared, -1).flatten(1, 2) for tensor in (key, value))
    longest = max(layout.lengths)
    output: Any = varlen.varlen_attn(
        query, key, value, layout.boundaries, layout.boundaries, longest, longest, **options
    )
    return output  # type: ignore[no-any-return]


def _triangles_suit(query: torch.Tensor, layout: Layout, variant: Variant) -> bool:
    """Not in 16 bits, where oneDNN would build a kernel for each block's shape."""
    longest = max(layout.lengths)
    return (
        query.is_cpu
        and query.dtype == torch.float32
        and torch.is_grad_enabled()
        and not (variant.cap or variant.dropout)
        and longest <= min(WHOLE_LENGTH, variant.window or longest)
        and len(query) > SHORT_LENGTH * len(layout.lengths)
    )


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


def _reorder(rows: torch.Tensor, there: torch.Tensor, back: torch.Tensor, unused: Any = None) -> torch.Tensor:
    moved: torch.Tensor = _Reorder.apply(rows, there, back, unused) if torch.is_grad_enabled() else rows[there]
    return moved


def _attend_groups(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: Layout, variant: Variant
) -> torch.Tensor:
    tokens, key_heads, _ = key.shape
    grouping = layout.grouping(key_heads)
    sizes = [count * length for count, length in grouping.groups]
    queries, keys, values = (
        _reorder(tensor.reshape(tokens * key_heads, -1), grouping.to_groups, grouping.to_tokens).split(sizes)
        for tensor in (query, key, value)
    )
    outputs = []
    for (count, length), *tensors in zip(grouping.groups, queries, keys, values, strict=True):
        q, k, v = (tensor.view(count, length, -1) for tensor in tensors)
        outputs.append(_attend_group(q.view(count, length, -1, k.shape[-1]), k, v, layout, variant))
    rows = torch.cat([output.reshape(size, -1) for output, size in zip(outputs, sizes, strict=True)])
    return _reorder(rows, grouping.to_tokens, grouping.to_groups, grouping.padding).view(tokens, query.shape[1], -1)


def _attend_group(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, layout: Layout, variant: Variant) -> torch.Tensor:
    """`q` is (rows, length, queries of one key head, size); `k` and `v` are (rows, length, size)."""
    length = k.shape[1]
    if _fused_kernel_suits(q, k, v, variant):
        k, v = (tensor[:, None].expand(-1, q.shape[2], -1, -1) for tensor in (k, v))
        options: dict[str, Any] = {"is_causal": True, "scale": variant.scale, "dropout_p": variant.dropout}
        return functional.scaled_dot_product_attention(q.transpose(1, 2), k, v, **options).transpose(1, 2)
    if length <= WHOLE_LENGTH:
        return _products(q, k, v, layout, variant)
    blocks = []
    for number, queries in enumerate(q.split(BLOCK_LENGTH, dim=1)):
        stop = number * BLOCK_LENGTH + queries.shape[1]
        start = max(0, number * BLOCK_LENGTH - (variant.window or length) + 1)
        arguments = (queries, k[:, start:stop], v[:, start:stop], layout, variant)
        recomputes = torch.is_grad_enabled()
        blocks.append(checkpoint(_products, *arguments, use_reentrant=False) if recomputes else _products(*arguments))
    return torch.cat(blocks, dim=1)


def _fused_kernel_suits(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, variant: Variant) -> bool:
    if variant.cap or (variant.window and variant.window < k.shape[1]):
        return False
    if variant.dropout and not torch.is_grad_enabled():
        return False  # zo must draw the masks that fmad does
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in (q, k, v)):
        return False  # it has no forward-mode rule
    # The CPU kernel is slow in 16 bits, and with dropout it falls back to a quadratic form.
    return q.device.type != "cpu" or (q.dtype == torch.float32 and not variant.dropout and k.shape[1] > SHORT_LENGTH)


def _products(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, layout: Layout, variant: Variant) -> torch.Tensor:
    """Two batched products, for queries that stand at the end of the keys."""
    rows, queries, shared, size = q.shape
    mask = _mask(layout, queries, k.shape[1], shared, variant.window, q.dtype)
    q = q.reshape(rows, queries * shared, size)
    if variant.cap:
        scores = torch.tanh(torch.bmm(q, k.mT) * (variant.scale / variant.cap)) * variant.cap + mask
    else:
        scores = torch.baddbmm(mask, q, k.mT, alpha=variant.scale)
    weights = functional.dropout(scores.softmax(-1), variant.dropout)
    return torch.bmm(weights, v).view(rows, queries, shared, -1)


def _mask(layout: Layout, queries: int, keys: int, shared: int, window: int | None, dtype: torch.dtype) -> torch.Tensor:
    """A view of one mask for the pass's longest document, whose last rows and columns serve every shorter block."""
    identity = (shared, window, dtype)
    if identity not in layout.masks:
        longest = max(layout.lengths) + BLOCK_LENGTH
        places = torch.arange(longest, device=layout.device)
        distance = places[-WHOLE_LENGTH:, None] - places
        hidden = (distance < 0) | (distance >= (window or longest))
        mask = torch.zeros(hidden.shape, dtype=dtype, device=layout.device).masked_fill_(hidden, -torch.inf)
        layout.masks[identity] = mask[:, None].expand(-1, shared, -1).flatten(0, 1)
    return layout.masks[identity][-queries * shared :, -keys:]
