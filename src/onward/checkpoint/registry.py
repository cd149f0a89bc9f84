"""Everything that decides the next step, by name. A checkpoint is exactly this registry."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from onward import compat
from onward.checkpoint.serialization import StateEncoder
from onward.checkpoint.stateful import (
    GradientsState,
    LaysOutState,
    ModuleState,
    OptimizerState,
    TensorState,
    TrackedState,
    plain_state,
    weights_within,
)
from onward.distributed.dtensor import is_sharded, local_part, sum_sharded_gradients
from onward.distributed.world import World
from onward.errors import InputError

CLOCK, STREAM, RANDOM, GRADIENTS, LOG = OWN_NAMES = ("clock", "stream", "rng", "gradients", "log")
_HOLDS_WEIGHTS = (nn.Module, torch.Tensor, dict, list)


class Registry:
    def __init__(self, world: World) -> None:
        self._world = world
        self.objects: dict[str, Any] = {}
        self.parts: dict[str, TrackedState] = {GRADIENTS: GradientsState(self.parameters, world)}
        self._parameters: dict[int, tuple[str, torch.Tensor]] = {}

    def add(self, objects: Mapping[str, Any]) -> list[str]:
        """Returns the names in the order for restoring: weights first, since they name the optimizers' parameters."""
        names = sorted(objects, key=lambda name: not isinstance(objects[name], _HOLDS_WEIGHTS))
        for name in names:
            if name in self.parts:
                owner = "onward's own state" if name in OWN_NAMES else "something tracked earlier"
                raise InputError(f"The name {name} is taken by {owner}.", "Track it under another name.")
            part = self._part_for(name, objects[name])
            StateEncoder().encode(part.state(), name)  # what cannot be stored fails now, not at the first save
            for key, weight in weights_within(objects[name], name):
                self._parameters.setdefault(id(weight), (key, weight))
            self.objects[name], self.parts[name] = objects[name], part
        return names

    def check_storable(self) -> None:
        """Checks state that appeared in training. It skips modules, whose frozen weights are slow to checksum."""
        for name, part in self.parts.items():
            if name not in OWN_NAMES and not isinstance(part, ModuleState):
                StateEncoder().encode(part.state(), name)

    def _part_for(self, name: str, value: Any) -> TrackedState:
        if isinstance(value, nn.parallel.DistributedDataParallel):
            raise InputError(
                f"{name} is wrapped in DistributedDataParallel, whose sums change their order after a restart.",
                "Track the bare module, and call run.reduce_gradients() before the optimizer's step.",
            )
        if isinstance(value, nn.Module):
            for key, parameter in value.named_parameters():
                self._parameters.setdefault(id(parameter), (f"{name}.{key}", parameter))
            if any(map(is_sharded, value.parameters())):
                sum_sharded_gradients(value)
            return ModuleState(value)
        if isinstance(value, torch.Tensor):
            self._parameters.setdefault(id(value), (name, value))
            return TensorState(value)
        if isinstance(value, torch.optim.Optimizer):
            return OptimizerState(value, self._name_of)
        return plain_state(name, value)

    def _name_of(self, parameter: torch.Tensor) -> str:
        return self._parameters.setdefault(id(parameter), (f"unnamed.{len(self._parameters)}", parameter))[0]

    def parameters(self) -> dict[str, torch.Tensor]:
        return dict(self._parameters.values())

    def of_kind(self, kind: type) -> Iterator[Any]:
        return (value for value in self.objects.values() if isinstance(value, kind))

    def states(self) -> dict[str, Any]:
        return {name: part.state() for name, part in self.parts.items()}

    @property
    def device(self) -> torch.device:
        return next((parameter.device for _, parameter in self._parameters.values()), torch.device("cpu"))

    def expected_bytes(self) -> int:
        """The size of one checkpoint over all ranks. An optimizer that has not stepped yet is estimated."""
        encoder = StateEncoder()
        encoder.encode(self.states(), "")
        total = sum(tensor.numel() * tensor.element_size() for tensor in encoder.tensors.values())
        for optimizer in self.of_kind(torch.optim.Optimizer):
            if not optimizer.state:
                total += sum(_expected_moment_bytes(optimizer, group) for group in optimizer.param_groups)
        return total

    def pending_bytes(self) -> int:
        """The bytes of gradients that a save within a step adds."""
        trained = [parameter for parameter in self.parameters().values() if parameter.requires_grad]
        return self._world.size * sum(local_part(parameter)[0].nbytes for parameter in trained)

    def buffer_versions(self) -> list[int]:
        """They differ once a forward pass has changed a buffer, as batch norm's does."""
        return [compat.version_of(buffer) for module in self.of_kind(nn.Module) for buffer in module.buffers()]

    def reduce_gradients(self) -> None:
        if self._world.size == 1:
            return
        whole = [p for p in self.parameters().values() if p.requires_grad and not is_sharded(p)]
        # A rank whose examples never reached a parameter must still join in its sum.
        used = self._world.all_max(*(parameter.grad is not None for parameter in whole)) if whole else []
        gradients = []
        for parameter in itertools.compress(whole, used):
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            gradients.append(parameter.grad)
        self._world.sum_in_place(gradients)


def _expected_moment_bytes(optimizer: torch.optim.Optimizer, group: Mapping[str, Any]) -> int:
    """Adam keeps two moments for each trained parameter, and SGD with momentum keeps one."""
    if isinstance(optimizer, LaysOutState):
        states = (optimizer.initial_state(torch.empty(p.shape, device="meta")) for p in group["params"])
        return sum(value.nbytes for state in states for value in state.values())
    trained: int = sum(p.numel() * p.element_size() for p in group["params"] if p.requires_grad)
    if "betas" in group:
        return 2 * trained
    return trained if group.get("momentum") else 0
