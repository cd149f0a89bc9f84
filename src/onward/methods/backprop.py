"""Gradients by the backward pass."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from onward import compat
from onward.distributed.dtensor import is_sharded, local_part
from onward.distributed.overlapped_sum import OverlappedSum
from onward.distributed.world import World
from onward.engine.protocols import Loss, LossFunction, Optimizer, SupportsBatch, Weights

PREFIX = "prefix"  # in a checkpoint

_NORM_BLOCK = 2**16  # one fp32 sum over a large embedding would lose the norm's fourth digit


@dataclass
class Backprop:
    objective: LossFunction
    weights: Weights
    world: World
    prefix_gradients: dict[str, torch.Tensor] | None = None  # what a carried prefix has gathered, for its backward pass
    _sum: OverlappedSum | None = field(default=None, init=False)  # from `expect_reduce` to `reduce`

    @property
    def pending(self) -> Mapping[str, Any]:
        return {} if self.prefix_gradients is None else {PREFIX: self.prefix_gradients}

    def accumulate(self, batch: SupportsBatch, scale: float, step: int) -> Loss:
        self.weights.open_gradients()
        loss = self.objective(batch, scale)
        with self._sum.during_backward() if self._sum else contextlib.nullcontext():
            loss.scaled.backward()
        return loss

    def expect_reduce(self) -> None:
        if self.world.size > 1 and not any(map(is_sharded, self.weights.masters.values())):
            self.weights.open_gradients()
            self._sum = OverlappedSum(self.weights.gradient_sums(), self.weights.settle_gradients)

    def reduce(self, step: int) -> float:
        if self.prefix_gradients:
            raise RuntimeError("A step has ended without the backward pass of a prefix that it carried.")
        self.weights.fill_gradients()
        gradients = [master.grad for master in self.weights.masters.values() if master.grad is not None]
        if any(map(is_sharded, gradients)):  # FSDP has summed them at every micro-batch
            return float(sum(self.world.gather(_squared_norm_at_once([local_part(g)[0] for g in gradients]))) ** 0.5)
        if self._sum:
            self._sum.finish()
            self._sum = None
        else:
            self.world.sum_in_place(gradients)
        return float(_squared_norm_at_once(gradients) ** 0.5)

    def gradient_is_zero(self, step: int) -> bool:
        gradients = (master.grad for master in self.weights.masters.values())
        return all_zero(local_part(gradient)[0] for gradient in gradients if gradient is not None)

    def apply(self, optimizer: Optimizer, learning_rate: float, gradient_factor: float, step: int) -> None:
        optimizer.step(learning_rate, gradient_factor)
        self.weights.refresh()

    def clear(self) -> None:
        self._sum = None
        self.weights.drop_gradients()
        if self.prefix_gradients:
            self.prefix_gradients.clear()


def all_zero(tensors: Iterable[torch.Tensor]) -> bool:
    """Decided on the device, with a single read."""
    return bool(~torch.stack([tensor.any() for tensor in tensors]).any())


def _squared_norm_at_once(tensors: list[torch.Tensor]) -> float:
    """CUDA's batched kernel takes few launches, and sums in blocks of its own."""
    if not tensors[0].is_cuda:
        return squared_norm(tensors)
    norms = compat.norm_of_each([tensor for tensor in tensors if tensor.numel()] or tensors, dtype=torch.float32)
    return float(torch.stack(norms).cpu().double().square().sum())


def squared_norm(tensors: Iterable[torch.Tensor]) -> float:
    """With a single read from the device."""
    norms = []
    for flat in (part for tensor in tensors for part in _flat_in_fp32(tensor)):
        if whole := flat.numel() // _NORM_BLOCK * _NORM_BLOCK:
            norms.append(torch.linalg.vector_norm(flat[:whole].view(-1, _NORM_BLOCK), dim=1))
            flat = flat[whole:]
        norms.append(torch.linalg.vector_norm(flat, dim=0, keepdim=True))
    return float(torch.cat(norms).cpu().double().square().sum())


def _flat_in_fp32(tensor: torch.Tensor) -> Iterable[torch.Tensor]:
    """A norm in bf16 has three digits, and a whole copy of a large table would count in the peak."""
    flat = tensor.reshape(-1)
    return [flat] if flat.element_size() > 2 else (part.float() for part in flat.split(16 * _NORM_BLOCK))
