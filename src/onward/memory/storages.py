"""Finds the storages behind tensors, which are what takes memory: views share one, and a wrapper has none."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch


def wraps_other_tensors(kind: type) -> bool:
    """True of DTensor, for one."""
    return hasattr(kind, "__tensor_flatten__")


def plain_tensors(value: Any) -> Iterator[torch.Tensor]:
    """The tensors with a storage of their own in a tensor or in nested lists, tuples and dicts."""
    if isinstance(value, torch.Tensor):
        if wraps_other_tensors(type(value)):
            names, _ = value.__tensor_flatten__()  # type: ignore[attr-defined]
            yield from plain_tensors([getattr(value, name) for name in names])
        elif value.is_sparse:
            yield from (value._indices(), value._values())
        elif torch._C._has_storage(value) and not value._is_zerotensor():
            yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from plain_tensors(item)
    elif isinstance(value, dict):
        yield from plain_tensors(list(value.values()))


def copies_within(operation: Any, args: Any) -> list[torch.Tensor]:
    """Empty stand-ins for the large copies that a CPU kernel makes of its arguments, where no dispatch mode sees."""
    if operation.namespace == "mkldnn" and operation.overloadpacket.__name__ == "_linear_pointwise":
        return [] if args[0].is_contiguous() else [args[0].new_empty(args[0].shape)]
    if torch.Tag.pointwise not in operation.tags:
        return []
    floats = [tensor for tensor in plain_tensors(args) if tensor.is_floating_point() and tensor.dim() and tensor.is_cpu]
    widest = max((tensor.dtype for tensor in floats), key=lambda dtype: dtype.itemsize, default=None)
    return [tensor.new_empty(tensor.shape, dtype=widest) for tensor in floats if tensor.dtype != widest]


def tensors_alive() -> list[torch.Tensor]:
    """Every tensor that Python holds, and their gradients, which it may not."""
    gc.collect()
    found = [value for value in gc.get_objects() if issubclass(type(value), torch.Tensor)]
    found = [
        t for t in found if not torch.nn.parameter.is_lazy(t) and not torch._C._functorch.is_functorch_wrapped_tensor(t)
    ]
    return found + [tensor.grad for tensor in found if tensor.is_leaf and tensor.grad is not None]


@contextlib.contextmanager
def reporting_resizes(report: Callable[[torch.UntypedStorage], None]) -> Iterator[None]:
    """FSDP frees and regrows gathered weights by a call that no dispatch mode sees."""
    resize = torch.UntypedStorage.resize_

    def resize_and_report(storage: torch.UntypedStorage, size: int) -> Any:
        result = resize(storage, size)
        report(storage)
        return result

    torch.UntypedStorage.resize_ = resize_and_report  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        torch.UntypedStorage.resize_ = resize  # type: ignore[method-assign]
