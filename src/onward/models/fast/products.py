"""The matrix products with weights."""

import torch

from onward.models.weights import add_to_sum

_BLOCK_ELEMENTS = 2**21


def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return left @ right


def add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """`total += left @ right` in fp32, with no temporary as large as a large `total`."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
        return
    rows = max(1, _BLOCK_ELEMENTS // total.shape[1]) if total.device.type == "cpu" else len(total)
    for place, block in zip(total.split(rows), left.split(rows), strict=True):
        add_to_sum(place, product(block, right))
