"""Adds rows to a table's gradient."""

from typing import Any

import torch


def add_rows(total: torch.Tensor, ids: torch.Tensor, rows: torch.Tensor) -> None:
    """`rows` are in fp32. A bf16 total gets each id's sum at once: term by term, it would stall at 256 like terms."""
    if total.dtype != rows.dtype:
        ordered = ids.sort().values  # `unique` would wait for the device
        sums = torch.zeros_like(rows).index_add_(0, torch.searchsorted(ordered, ids.contiguous()), rows)
        ids, rows = ordered, sums.to(total.dtype)
    total.index_add_(0, ids, rows)


def copies_of_rows(table: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """`index_select` for ids that repeat, whose gradients are summed in fp32."""
    if table.dtype == torch.float32 or not torch.is_grad_enabled():
        return table.index_select(0, ids)
    return _Copies.apply(table, ids)  # type: ignore[no-any-return, no-untyped-call]


class _Copies(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        ctx.shape, ctx.ids = table.shape, ids
        return table.index_select(0, ids)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        total = gradient.new_zeros(ctx.shape, dtype=torch.float32)
        return total.index_add_(0, ctx.ids, gradient.float()).to(gradient.dtype), None
