"""The one owner of precision: fp32 masters beside the weights that the model computes with."""

import functools
import weakref
from typing import Any

import torch
from torch import nn

from onward import compat
from onward.distributed.dtensor import is_sharded
from onward.models.gradient_batches import GradientBatch, is_batched
from onward.models.loading import loaded_dtype

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "pure_bf16": torch.bfloat16}
_CAST_BLOCK = 2**19


def gradient_sum_of(weight: torch.Tensor) -> torch.Tensor | None:
    """The tensor into which a weight's gradient may be added directly, past autograd; None under FSDP."""
    master = getattr(weight, "master", None)
    return None if master is None else master().grad


class TrainedWeights:
    """Casts parameters and never buffers, since `model.to` would round the rotary frequencies too.

    Each gradient is added to an fp32 sum as it appears. The sums are made once, so that steps do not scatter them
    among the activations, and are the masters' `.grad` only within a step, so that other saves leave them out.
    If `pure`, each weight is its own master, and its gradient is summed in its own dtype.
    """

    def __init__(self, model: Any, dtype: torch.dtype, *, copy_frozen: bool, pure: bool = False) -> None:
        self._pure = pure
        self.masters: dict[str, nn.Parameter] = {}
        self._copies: list[tuple[nn.Parameter, nn.Parameter]] = []
        self._sums: dict[str, torch.Tensor] = {}
        self._batch = GradientBatch()
        self._open = False
        kept = dict(model.named_buffers()).keys() & model.state_dict().keys()
        constants = {name: buffer for name, buffer in model.named_buffers() if name in kept}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                self.masters[name] = self._master_of(parameter, loaded_dtype(model, name, dtype))
            elif copy_frozen:
                constants[name] = parameter.detach()
                if not is_sharded(parameter):
                    parameter.data = parameter.data.to(loaded_dtype(model, name, dtype))
        self.stored = _module_of(self.masters, constants)  # what a checkpoint holds of the model

    def _master_of(self, working: nn.Parameter, dtype: torch.dtype) -> nn.Parameter:
        if is_sharded(working):  # FSDP's policy does the casting
            return working
        master = working
        working.data = working.data.to(dtype if self._pure else torch.float32)
        if dtype != working.dtype:
            master = nn.Parameter(working.data)
            working.data = master.data.to(dtype)
            working.register_post_accumulate_grad_hook(functools.partial(_move_gradient, self._batch))
            self._copies.append((working, master))
        working.master = weakref.ref(master)  # type: ignore[attr-defined]
        return master

    def open_gradients(self) -> None:
        if self._open:
            return
        self._open = True
        reused = []
        for name, master in self.masters.items():
            if is_sharded(master):
                continue
            if master.grad is None and name in self._sums:
                master.grad = self._sums[name]
                reused.append(master.grad)
            elif master.grad is None:
                master.grad = torch.zeros_like(master)
            self._sums[name] = master.grad
        if reused:
            compat.zero_each_(reused)

    def fill_gradients(self) -> None:
        self.open_gradients()
        for master in self.masters.values():
            if master.grad is None:  # FSDP makes a shard's gradient only in a backward pass
                master.grad = torch.zeros_like(master)

    def gradient_sums(self) -> dict[torch.Tensor, torch.Tensor]:
        working = {master: weight for weight, master in self._copies}
        return {working.get(master, master): master.grad for master in self.masters.values() if master.grad is not None}

    def settle_gradients(self) -> None:
        self._batch.flush()

    def drop_gradients(self) -> None:
        self._open = False
        self._batch.clear()  # a backward pass that raised has left its terms there
        for master in self.masters.values():
            master.grad = None

    @torch.no_grad()
    def refresh(self) -> None:
        if self._copies:
            compat.copy_each_(*zip(*self._copies, strict=True))


def _move_gradient(batch: GradientBatch, working: torch.Tensor) -> None:
    total = gradient_sum_of(working)
    if total is not None and working.grad is not None:
        (batch.add if is_batched(total) else add_to_sum)(total, working.grad)
    working.grad = None


def add_to_sum(total: torch.Tensor, term: torch.Tensor) -> None:
    """A CPU adds across dtypes through a whole fp32 copy of the term; in blocks, that copy stays in the cache."""
    if total.device.type != "cpu" or total.numel() <= 2 * _CAST_BLOCK:
        total.add_(term)
        return
    rows = max(1, _CAST_BLOCK * len(total) // total.numel())
    for place, block in zip(total.split(rows), term.split(rows), strict=True):
        place.add_(block)


def _module_of(parameters: dict[str, nn.Parameter], buffers: dict[str, torch.Tensor]) -> nn.Module:
    """An empty tree of modules that holds these tensors under their names."""
    root = nn.Module()
    for name, tensor in (parameters | buffers).items():
        *path, leaf = name.split(".")
        module = root
        for step in path:
            if not hasattr(module, step):
                module.add_module(step, nn.Module())
            module = module.get_submodule(step)
        if name in parameters:
            module.register_parameter(leaf, parameters[name])
        else:
            module.register_buffer(leaf, tensor)
    return root
