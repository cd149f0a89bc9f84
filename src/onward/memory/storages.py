"""Finds the storages behind tensors, which are what takes memory: views share one, and a wrapper has none."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch

from onward import compat


def plain_tensors(value: Any) -> Iterator[torch.Tensor]:
    """The tensors with a storage of their own in a tensor or in nested lists, tuples and dicts."""
    if isinstance(value, torch.Tensor):
        if compat.wraps_other_tensors(type(value)):
            yield from plain_tensors(compat.inner_tensors(value))
        elif value.is_sparse:
            yield from compat.sparse_parts(value)
        elif compat.has_storage(value) and not compat.is_zero_tensor(value):
            yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from plain_tensors(item)
    elif isinstance(value, dict):
        yield from plain_tensors(list(value.values()))


def copies_within(operation: Any, args: Any) -> list[torch.Tensor]:
    """Empty tensors as large as the copies that a CPU kernel makes of its arguments, unseen by any dispatch mode."""
    if compat.name_of(operation) == compat.ONEDNN_LINEAR:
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
    found = [t for t in found if not torch.nn.parameter.is_lazy(t) and not compat.is_functorch_wrapper(t)]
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
