"""The matrix products with weights, through the library that is fastest on the processor."""

import functools

import torch

from onward.engine.environment import processor_name


@functools.cache
def _onednn_is_faster_in_fp32() -> bool:
    """torch sends fp32 products to MKL, which on AMD's processors leaves AVX-512 unused and runs at half the rate."""
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and "AMD" in processor_name() and torch.backends.mkldnn.is_available()


def _prefers_onednn(left: torch.Tensor) -> bool:
    return left.dtype == torch.float32 and left.device.type == "cpu" and _onednn_is_faster_in_fp32()


def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Of two matrices. It has no derivatives of its own: call it within an autograd function."""
    if _prefers_onednn(left):
        result: torch.Tensor = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
        return result
    return left @ right


def add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    if left.dtype == total.dtype and not _prefers_onednn(left):
        total.addmm_(left, right)
    else:
        total.add_(product(left, right))
