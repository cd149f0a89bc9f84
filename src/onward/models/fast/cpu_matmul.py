"""The matrix products with weights, through the library that is fastest on the processor."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from onward import compat
from onward.engine.environment import processor_name
from onward.models.mixed_precision import gradient_sum_of
from onward.models.patches import Patches


@functools.cache
def _onednn_is_faster_in_fp32() -> bool:
    """torch sends fp32 products to MKL, which on AMD's processors leaves AVX-512 unused and runs at half the speed."""
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and "AMD" in processor_name() and torch.backends.mkldnn.is_available()


def _prefers_onednn(left: torch.Tensor) -> bool:
    return left.dtype == torch.float32 and left.device.type == "cpu" and _onednn_is_faster_in_fp32()


def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Of two matrices. It has no derivatives of its own: call it within an autograd function."""
    if _prefers_onednn(left):
        result: torch.Tensor = compat.onednn_linear(left, right.T, None, "none", [], "")
        return result
    return left @ right


def linear(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """As `product`, for a linear layer."""
    if _prefers_onednn(rows):
        result: torch.Tensor = compat.onednn_linear(rows, weight, bias, "none", [], "")
        return result
    return nn.functional.linear(rows, weight, bias)


def add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    if left.dtype == total.dtype and not _prefers_onednn(left):
        total.addmm_(left, right)
    else:
        total.add_(product(left, right))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.weight = weight
        ctx.save_for_backward(rows if weight.requires_grad else None)
        return product(rows, weight.T)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        (rows,), (rows_need_one, weight_needs_one) = ctx.saved_tensors, ctx.needs_input_grad
        for_rows = product(gradient, ctx.weight) if rows_need_one else None
        return for_rows, product(gradient.T, rows) if weight_needs_one else None


def _project(layer: nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    if not (_prefers_onednn(inputs) and torch.is_grad_enabled()):
        return nn.Linear.forward(layer, inputs)
    outputs: torch.Tensor = _Linear.apply(inputs.flatten(0, -2), layer.weight).view(*inputs.shape[:-1], -1)
    return outputs if layer.bias is None else outputs + layer.bias


def _groups(ends: list[int]) -> Iterator[tuple[int, slice]]:
    """Those that have rows."""
    bounds = enumerate(itertools.pairwise([0, *ends]))
    return ((expert, slice(start, stop)) for expert, (start, stop) in bounds if stop > start)


def _padded(rows: torch.Tensor) -> torch.Tensor:
    """To one of four lengths between each two powers of two."""
    step = max(32, 2 ** len(rows).bit_length() // 8)
    return nn.functional.pad(rows, (0, 0, 0, -len(rows) % step))


class _GroupedProduct(torch.autograd.Function):
    """oneDNN builds a kernel for each shape, which takes about half as long as an expert's product itself."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, weight: torch.Tensor, is_transposed: bool, ends: list[int]) -> Any:
        ctx.save_for_backward(rows if weight.requires_grad else None)
        ctx.weight, ctx.is_transposed, ctx.ends = weight, is_transposed, ends
        stack = weight if is_transposed else weight.mT
        outputs = rows.new_empty(len(rows), stack.shape[2])
        for expert, own in _groups(ends):
            outputs[own] = product(_padded(rows[own]), stack[expert])[: own.stop - own.start]
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None, None, None]:
        (rows,), stack = ctx.saved_tensors, ctx.weight.mT if ctx.is_transposed else ctx.weight
        for_rows, total, for_weight = gradient.new_empty(len(gradient), stack.shape[2]), None, None
        if rows is not None and (total := gradient_sum_of(ctx.weight)) is None:
            total = for_weight = torch.zeros_like(ctx.weight)
        for expert, own in _groups(ctx.ends):
            padded = _padded(gradient[own])
            for_rows[own] = product(padded, stack[expert])[: own.stop - own.start]
            if total is not None:
                left, right = (_padded(rows[own]), padded) if ctx.is_transposed else (padded, _padded(rows[own]))
                add_product(total[expert], left.T, right)
        return for_rows, for_weight, None, None


def grouped_linear(rows: torch.Tensor, weight: torch.Tensor, is_transposed: bool, ends: torch.Tensor) -> Any:
    """The rows up to each end, through that expert's matrix. The planner's tensors have no ends to read."""
    takes_onednn = rows.is_cpu and (rows.dtype == torch.bfloat16 or _prefers_onednn(rows))
    if takes_onednn and torch.is_grad_enabled() and not compat.is_fake(rows):
        return _GroupedProduct.apply(rows.to(weight.dtype), weight, is_transposed, ends.tolist())
    return compat.grouped_product(rows, weight if is_transposed else weight.mT, ends)


def use_onednn_where_faster(decoder: nn.Module, patches: Patches) -> None:
    if not _onednn_is_faster_in_fp32():
        return
    for module in decoder.modules():
        if type(module) is nn.Linear:
            patches.add(module, "forward", functools.partial(_project, module))
