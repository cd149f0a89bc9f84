"""How each kind of tracked object gives its state and takes it back."""

import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import nn

from onward import compat
from onward.checkpoint.safetensors_io import StoredTensor
from onward.checkpoint.serialization import Partial, Replicated, decode
from onward.checkpoint.state_files import CheckpointReader, checksum_of
from onward.distributed.dtensor import is_sharded
from onward.distributed.world import World
from onward.errors import InputError

# Below this, a copy costs little and spares the user from having to rebuild the very same frozen weights.
_FROZEN_BYTES_COPIED = 64 * 2**20
_SAME_CODE = "Resume with the model and optimizer that wrote it, or choose another folder."


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


@runtime_checkable
class LaysOutState(Protocol):
    """An optimizer whose state is not simply shaped and sharded like the parameters."""

    def initial_state(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]: ...


class TrackedState(Protocol):
    def state(self) -> Any: ...

    def restore(self, reader: CheckpointReader, name: str) -> None: ...


@dataclass(frozen=True)
class PlainState:
    """State that each rank stores for itself."""

    state: Callable[[], Any]
    load: Callable[[Any], Any]

    def restore(self, reader: CheckpointReader, name: str) -> None:
        self.load(reader.state(name))


@dataclass(frozen=True)
class TensorState:
    tensor: torch.Tensor

    def state(self) -> Any:
        return Replicated(self.tensor) if self.tensor.requires_grad else self.tensor

    def restore(self, reader: CheckpointReader, name: str) -> None:
        _read_in_place(reader.state(name, lazy=True), self.tensor)


class ModuleState:
    """Weights are read into place one by one. Buffers are each rank's own, as batch norm's statistics are."""

    def __init__(self, module: nn.Module) -> None:
        if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
            cause = f"Cannot track the {type(module).__name__}: it has lazy layers with no shape yet."
            raise InputError(cause, "Call it on one batch before run.track.")
        self.module = module
        frozen = {key: p for key, p in module.named_parameters() if not p.requires_grad and not is_sharded(p)}
        large = sum(parameter.nbytes for parameter in frozen.values()) > _FROZEN_BYTES_COPIED
        self._frozen = {key: checksum_of(parameter) for key, parameter in frozen.items()} if large else {}
        self._required_grad = {key: parameter.requires_grad for key, parameter in module.named_parameters()}

    def _live(self) -> dict[str, Any]:
        # Buffers that the module keeps out of its state_dict may change in training all the same.
        return {**dict(self.module.named_buffers()), **self.module.state_dict(keep_vars=True)}

    def state(self) -> dict[str, Any]:
        values, frozen, seen = {}, {}, set()
        for key, value in self._live().items():
            if isinstance(value, torch.Tensor) and id(value) in seen:
                continue  # tied to an earlier key
            seen.add(id(value))
            if key in self._frozen and checksum_of(value) == self._frozen[key]:
                frozen[key] = self._frozen[key]
            else:
                values[key] = Replicated(value) if isinstance(value, nn.Parameter) else value
        switched = {
            key: parameter.requires_grad
            for key, parameter in self.module.named_parameters()
            if parameter.requires_grad != self._required_grad.get(key, parameter.requires_grad)
        }
        training = [module.training for module in self.module.modules()]
        return {"values": values, "frozen": frozen, "training": training, "requires_grad": switched}

    def _replace_buffers(self, nodes: Mapping[str, Any], reader: CheckpointReader) -> set[str]:
        """Restore those that cannot be read into place, as where training has put another tensor in their stead."""
        replaced, taken = set(), set()
        for prefix, module in self.module.named_modules():
            for field, buffer in list(compat.buffer_slots(module).items()):
                key = f"{prefix}.{field}".removeprefix(".")
                node = nodes.get(key)
                if node is None:
                    continue
                if buffer is None or id(buffer) in taken or not _has_room(buffer, decode(node, reader.find, lazy=True)):
                    value = decode(node, reader.find)
                    setattr(module, field, value if buffer is None else value.to(buffer.device))
                    replaced.add(key)
                taken.add(id(getattr(module, field)))
        return replaced

    def restore(self, reader: CheckpointReader, name: str) -> None:
        tree = reader.trees[name]
        replaced = self._replace_buffers(tree["values"], reader)
        live = self._live()
        stored = {*tree["values"], *tree["frozen"]}
        tied = {id(live[key]) for key in stored & set(live)}
        only_live = {key for key, value in live.items() if key not in stored and id(value) not in tied}
        if odd := only_live | (stored - set(live)):
            raise InputError(f"{name} does not fit {reader.checkpoint.path}: only one has {min(odd)}.", _SAME_CODE)
        for key, checksum in tree["frozen"].items():
            if (self._frozen.get(key) or checksum_of(live[key])) != checksum:
                raise InputError(
                    f"The frozen weight {name}.{key} is not the one that {reader.checkpoint.path} trained with.",
                    "Frozen weights are not copied into checkpoints: load the same ones before run.track.",
                )
        buffers = dict(self.module.named_buffers())
        extra = {}
        for key, node in tree["values"].items():
            if not (isinstance(live[key], nn.Parameter) or key in buffers):
                extra[key] = decode(node, reader.find)
            elif key not in replaced:
                _read_in_place(decode(node, reader.find, lazy=True), live[key])
        if extra:
            self.module.load_state_dict(extra, strict=False)
        for module, training in zip(self.module.modules(), tree["training"], strict=False):
            module.training = training
        for key, requires_grad in tree["requires_grad"].items():
            live[key].requires_grad_(requires_grad)


def _has_room(buffer: torch.Tensor, stored: Any) -> bool:
    if not isinstance(stored, StoredTensor) or buffer.is_sparse:
        return False
    is_expanded = any(size > 1 and not stride for size, stride in zip(buffer.shape, buffer.stride(), strict=True))
    return (stored.shape, stored.dtype) == (buffer.shape, buffer.dtype) and not is_expanded


def _read_in_place(stored: StoredTensor, target: torch.Tensor) -> None:
    if stored.shape != target.shape:
        raise _other_shape(stored.key, stored.shape, target.shape)
    stored.read_into(target)


def _other_shape(key: str, stored: torch.Size, live: torch.Size) -> InputError:
    return InputError(f"{key} has the shape {list(stored)} in the checkpoint and {list(live)} now.", _SAME_CODE)


class OptimizerState:
    """Keyed by the parameters' names, and restored in the dtypes that it had."""

    def __init__(self, optimizer: torch.optim.Optimizer, name_of: Callable[[torch.Tensor], str]) -> None:
        self.optimizer = optimizer
        self._name_of = name_of

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def state(self) -> dict[str, Any]:
        state = self.optimizer.state_dict()
        names = [self._name_of(parameter) for parameter in self.parameters()]
        state["param_groups"] = [
            {**group, "params": [names[place] for place in group["params"]]} for group in state["param_groups"]
        ]
        state["state"] = {
            names[place] if isinstance(place, int) else place: _replicated(values)
            for place, values in state["state"].items()
        }
        return dict(state)

    def restore(self, reader: CheckpointReader, name: str) -> None:
        tree = reader.trees[name]
        state = decode({**tree, "state": {}}, reader.find)
        parameters = {self._name_of(parameter): parameter for parameter in self.parameters()}
        if [key for group in state["param_groups"] for key in group["params"]] != list(parameters):
            raise InputError(f"{name} has other parameters than in {reader.checkpoint.path}.", _SAME_CODE)
        places = {key: place for place, key in enumerate(parameters)}
        for group in state["param_groups"]:
            group["params"] = [places[key] for key in group["params"]]
        try:
            moments = {key: self._load(node, parameters.get(key), reader) for key, node in tree["state"].items()}
        except KeyError as error:
            remedy = "Remove that checkpoint, and the one before it is used."
            raise InputError(f"{reader.checkpoint.path} lacks the optimizer's {error}.", remedy) from None
        self.optimizer.load_state_dict({**state, "state": {places.get(key, key): moments[key] for key in moments}})
        # torch has cast the state to each parameter's dtype, which would round fp32 moments beside bf16 weights.
        for key, values in moments.items():
            if key in parameters and isinstance(values, dict):
                live = self.optimizer.state[parameters[key]]
                live.update({field: _on_device_of(value, live.get(field)) for field, value in values.items()})

    def _load(self, node: Any, parameter: torch.Tensor | None, reader: CheckpointReader) -> Any:
        if parameter is None or not isinstance(self.optimizer, LaysOutState):
            return _load_beside(node, parameter, reader)
        values = self.optimizer.initial_state(parameter)
        for field, value in values.items():
            _read_in_place(decode(node[field], reader.find, lazy=True), value)
        return values

    def restore_groups(self, reader: CheckpointReader, name: str) -> None:
        """Restores the learning rates again, after a scheduler's constructor has reset them."""
        stored = decode(reader.trees[name]["param_groups"], reader.find)
        for group, values in zip(self.optimizer.param_groups, stored, strict=True):
            group.update({key: value for key, value in values.items() if key != "params"})


def _replicated(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    return {field: Replicated(value) if isinstance(value, torch.Tensor) else value for field, value in values.items()}


def _load_beside(node: Any, parameter: torch.Tensor | None, reader: CheckpointReader) -> Any:
    if parameter is None or any(field.startswith("$") for field in node):
        return decode(node, reader.find)
    values = {}
    for field, child in node.items():
        stored = reader.find(child["$tensor"]) if isinstance(child, dict) and "$tensor" in child else None
        like_parameter = stored is not None and field != "step" and stored.shape == parameter.shape
        values[field] = stored.load_like(parameter) if stored and like_parameter else decode(child, reader.find)
    return values


def _on_device_of(stored: Any, placed: Any) -> Any:
    """The stored value, on the device where the optimizer wants it."""
    both = isinstance(stored, torch.Tensor) and isinstance(placed, torch.Tensor)
    return stored.to(placed.device) if both else stored


@dataclass(frozen=True)
class GradientsState:
    """The gradients so far, unreduced: a save must not change the order of a sum. None is not zero."""

    parameters: Callable[[], Mapping[str, torch.Tensor]]
    world: World

    def state(self) -> dict[str, Any]:
        return {key: Partial(p.grad) for key, p in self.parameters().items() if p.grad is not None}

    def restore(self, reader: CheckpointReader, name: str) -> None:
        stored, own = reader.tensors_under(name), reader.trees[name]
        for key, parameter in self.parameters().items():
            if "$sparse" in own.get(key, ()):
                parameter.grad = decode(own[key], reader.find)
            elif key in stored and is_sharded(parameter):
                parameter.grad = _gradient_of(parameter, stored[key])
            elif key in stored:
                # Each term of the sum goes to exactly one rank, however many there are now.
                terms = stored[key].written_by(lambda rank: rank % self.world.size == self.world.rank)
                parameter.grad = _gradient_of(parameter, terms) if terms.entry["pieces"] else None
            else:
                parameter.grad = None


def _gradient_of(parameter: torch.Tensor, stored: StoredTensor) -> torch.Tensor:
    """In the dtype that the parameter takes now, which an accepted change of precision may have changed."""
    dtype = parameter.grad_dtype or stored.dtype
    return stored.read_into(torch.empty_like(parameter, dtype=dtype, requires_grad=False))


def _members(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, list | tuple) else ()


def weights_within(value: Any, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    """The trained tensors in nested dicts, lists and tuples."""
    if isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf:
        yield path, value
    for key, member in _members(value):
        yield from weights_within(member, f"{path}.{key}")


def _into_weights(state: Any, weights: Mapping[str, torch.Tensor], path: str) -> Any:
    """An optimizer holds the weights themselves, so they must stay the same objects."""
    if path in weights and isinstance(state, torch.Tensor):
        if state.shape != weights[path].shape:
            raise _other_shape(path, state.shape, weights[path].shape)
        weights[path].detach().copy_(state)
        return weights[path]
    members = [(key, _into_weights(member, weights, f"{path}.{key}")) for key, member in _members(state)]
    if isinstance(state, tuple):
        return type(state)([member for _, member in members])
    for key, member in members:
        state[key] = member
    return state


def plain_state(name: str, value: Any) -> PlainState:
    if isinstance(value, torch.Generator):
        return PlainState(value.get_state, value.set_state)
    if isinstance(value, random.Random):
        return PlainState(value.getstate, value.setstate)
    if isinstance(value, np.random.RandomState):
        return PlainState(value.get_state, value.set_state)
    if isinstance(value, np.random.Generator):
        return PlainState(lambda: value.bit_generator.state, lambda state: setattr(value.bit_generator, "state", state))
    if isinstance(value, Stateful):
        return PlainState(value.state_dict, value.load_state_dict)
    if isinstance(value, dict | list | set | deque):

        def refill(state: Any) -> None:
            state = _into_weights(state, dict(weights_within(value, name)), name)
            value.clear()
            (value.update if isinstance(value, dict | set) else value.extend)(state)

        return PlainState(lambda: value, refill)
    raise InputError(
        f"Cannot track {name}: a {type(value).__name__} has no state_dict() and load_state_dict().",
        "Give it both, or keep its values in a dict and track that.",
    )
