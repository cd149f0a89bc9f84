"""Adds rows to a table's gradient."""

import torch


def add_rows(total: torch.Tensor, ids: torch.Tensor, rows: torch.Tensor) -> None:
    """`rows` are in fp32. A bf16 total gets each id's sum at once: term by term, it would stall at 256 like terms."""
    if total.dtype != rows.dtype:
        ordered = ids.sort().values  # `unique` would wait for the device
        sums = torch.zeros_like(rows).index_add_(0, torch.searchsorted(ordered, ids.contiguous()), rows)
        ids, rows = ordered, sums.to(total.dtype)
    total.index_add_(0, ids, rows)
