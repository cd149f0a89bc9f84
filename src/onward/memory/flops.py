"""Counts the floating-point operations of matrix products, convolutions and attention."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._guards import active_fake_mode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry, shape_wrapper

from onward.memory.storages import wraps_other_tensors

TensorShape = Sequence[int]
aten = torch.ops.aten


def _added_product(total: TensorShape, left: TensorShape, right: TensorShape, *rest: Any, **named: Any) -> int:
    return 2 * math.prod(left) * right[-1]


def _grouped_product(left: TensorShape, right: TensorShape, *rest: Any, **named: Any) -> int:
    """Of experts: each row meets one expert's matrix, however many there are."""
    return 2 * math.prod(left[-2:] if len(right) == 2 else left) * right[-1]


def _linear(rows: TensorShape, weight: TensorShape, *rest: Any, out_shape: TensorShape, **named: Any) -> int:
    return 2 * math.prod(out_shape) * rows[-1]


def _attention(query: TensorShape, key: TensorShape, value: TensorShape, *rest: Any, **named: Any) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _attention_backward(
    gradient: TensorShape, query: TensorShape, key: TensorShape, value: TensorShape, *rest: Any, **named: Any
) -> int:
    """The kernel forms the scores again, and then the gradients of the scores, values, queries and keys."""
    return 2 * math.prod(query[:-1]) * key[-2] * (3 * query[-1] + 2 * value[-1])


# What torch's own table lacks, and so counts as zero.
_FORMULAS: dict[Any, Callable[..., int]] = {
    aten.addmm_: _added_product,
    aten.baddbmm_: _added_product,
    aten._grouped_mm: _grouped_product,
    aten._scaled_dot_product_flash_attention_for_cpu: _attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: _attention_backward,
}
if hasattr(torch.ops.mkldnn, "_linear_pointwise"):
    _FORMULAS[torch.ops.mkldnn._linear_pointwise] = _linear


class FlopCounter(TorchDispatchMode):
    """`total` is the FLOPs within the block, on this rank: two for each multiplication and addition in a product.

    It uses the formulas of torch's FlopCounterMode but not that mode itself, which runs some operations as their
    decompositions and hooks every module: counting must change neither the rounding nor what stays alive.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.total = 0
        self._own_fake_mode: Any = None
        self._has_seen_wrapper = False
        self._formulas = {**flop_registry, **{name: shape_wrapper(count) for name, count in _FORMULAS.items()}}

    def __enter__(self) -> "FlopCounter":
        self._own_fake_mode = active_fake_mode()
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(wraps_other_tensors, types)):
            self._has_seen_wrapper = True
            return NotImplemented  # the wrapper runs first, and its operations on the local parts come back here
        kwargs = kwargs or {}
        formula = self._formulas.get(func._overloadpacket)
        if formula is None and torch.is_inference_mode_enabled():
            with self:  # without autograd, `linear` and `matmul` arrive whole
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = func(*args, **kwargs)
        if formula is not None and not self._is_only_finding_shapes():
            self.total += formula(*args, **kwargs, out_val=result)
        return result

    def _is_only_finding_shapes(self) -> bool:
        """DTensor first tries an operation at its full size, on fake tensors."""
        return self._has_seen_wrapper and active_fake_mode() is not self._own_fake_mode
