"""What stays in memory from step to step: weights, masters, gradient sums and the optimizer's state."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from onward.memory.storages import plain_tensors
from onward.models.loading import transformer_blocks
from onward.optim.blockwise import BlockwiseOptimizer, update_bytes
from onward.planner.fake_model import FakeModel
from onward.planner.fake_trace import peak_of
from onward.settings.schema import Settings

STATE_KINDS = ("weights", "masters", "gradients", "optimizer")
# NF4: half a byte a weight, a byte of scale for 64 of them, and four bytes for 256 of those scales.
_NF4_SCALE_BYTES = 1 / 64 + 4 / (64 * 256)
_FP32 = 4
_8BIT_MOMENT_BYTES = 2 + 4 / 128  # two codes, and two bases for each block


@dataclass(frozen=True)
class Weight:
    """One tensor of the model, with the bytes that come with it."""

    count: int  # of its elements
    working: int
    master: int  # 0 where the working weight is the master
    gradient: int
    optimizer: int
    block: int | None  # None outside the blocks
    copies: int = 1  # of blocks like its own
    is_linear: bool = False


@dataclass(frozen=True)
class ModelStates:
    weights: tuple[Weight, ...]
    buffers: int
    head: Weight | None
    update_rise: int  # for a moment, in the optimizer's step

    @functools.cached_property
    def count(self) -> int:
        return sum(weight.count * weight.copies for weight in self.weights)

    @functools.cached_property
    def trained_count(self) -> int:
        return sum(weight.count * weight.copies for weight in self.weights if weight.gradient)

    def largest(self, *, trained: bool) -> int:
        return max(weight.count for weight in self.weights if weight.gradient or not trained)

    def whole(self) -> dict[str, int]:
        def total(field: str) -> int:
            return sum(getattr(weight, field) * weight.copies for weight in self.weights)

        sizes = (total("working") + self.buffers, total("master"), total("gradient"), total("optimizer"))
        return dict(zip(STATE_KINDS, sizes, strict=True))

    def sharded(self, ranks: int) -> dict[str, int]:
        """A rank's shards, and the weights that it has gathered: the root's, a block's, and the next block's."""
        shards = {kind: -(-size // ranks) for kind, size in self.whole().items()}
        without_master = sum(weight.working * weight.copies for weight in self.weights if not weight.master)
        root, block = self.units("working")
        return shards | {"weights": -(-without_master // ranks) + self.buffers + root + 2 * block}

    def units(self, field: str) -> tuple[int, int]:
        """The bytes outside the blocks, and in the largest block."""
        sizes: Counter[int | None] = Counter()
        for weight in self.weights:
            sizes[weight.block] += getattr(weight, field)
        return sizes.pop(None, 0), max(sizes.values(), default=0)

    def in_4bit(self) -> "ModelStates":
        """The scales count as buffers, since every rank keeps them all."""

        def applies(weight: Weight) -> bool:
            return weight.is_linear and weight.block is not None and not weight.gradient

        def quantized(weight: Weight) -> Weight:
            return dataclasses.replace(weight, working=weight.count // 2) if applies(weight) else weight

        scales = round(_NF4_SCALE_BYTES * sum(w.count * w.copies for w in self.weights if applies(w)))
        return dataclasses.replace(self, weights=tuple(map(quantized, self.weights)), buffers=self.buffers + scales)


def measure_model_states(fake_model: FakeModel, device: str) -> ModelStates:
    """`device` is the job's, which need not be the fake model's."""
    train_state, copies = fake_model.train_state, Counter(fake_model.stands_for)
    optimizers = list(train_state.optimizers.by_name.values())
    blockwise = next((one for one in optimizers if isinstance(one, BlockwiseOptimizer)), None)

    def update() -> None:
        if blockwise is None:
            train_state.optimizers.step(1e-3, 1.0)
        else:  # its step is thousands of small calls, which would take minutes on fake tensors
            blockwise.state.update({w: blockwise.initial_state(w) for w in train_state.weights.masters.values()})

    with fake_model.running():
        train_state.weights.open_gradients()
    first_update = peak_of(fake_model, update)
    states: dict[Any, Any] = {master: state for one in optimizers for master, state in one.state.items()}
    places = {weight: place for place, block in fake_model.blocks.items() for weight in block.parameters()}
    linear = _linear_weights(fake_model.model)

    settings = train_state.objective.task.settings
    stores_frozen_in_fp32 = not settings.lora_rank and settings.precision != "pure_bf16"

    def describe(working: Any) -> Weight:
        master = working.master() if working.requires_grad else None
        is_copied = (
            working.dtype != torch.float32 and stores_frozen_in_fp32 if master is None else master is not working
        )
        return Weight(
            count=working.numel(),
            working=working.nbytes,
            master=_FP32 * working.numel() if is_copied else 0,
            gradient=0 if master is None else master.nbytes,
            optimizer=_bytes(plain_tensors(states.get(master))),
            block=places.get(working),
            copies=copies[places[working]] if working in places else 1,
            is_linear=working in linear,
        )

    described = {weight: describe(weight) for weight in fake_model.model.parameters()}
    in_blocks = {place: _bytes(block.buffers()) for place, block in fake_model.blocks.items()}
    buffers = _bytes(fake_model.model.buffers()) + sum(size * (copies[place] - 1) for place, size in in_blocks.items())
    rise = max(0, first_update - sum(weight.optimizer for weight in described.values()))
    if blockwise is not None:
        rise = update_bytes(device, sum(w.count * w.copies for w in described.values() if w.gradient))
    return ModelStates(tuple(described.values()), buffers, described.get(_head_weight(fake_model.model)), rise)


def assumed_model_states(skeleton: Any, dtype: torch.dtype, settings: Settings) -> ModelStates:
    """For a model that cannot even be assembled on fake tensors. Without LoRA all of it trains, with two moments."""
    kept = dtype.itemsize if settings.precision == "pure_bf16" else _FP32
    moments = _8BIT_MOMENT_BYTES if settings.optimizer == "adamw_8bit" else 2 * _FP32
    places = {w: place for place, block in enumerate(transformer_blocks(skeleton)) for w in block.parameters()}
    linear = _linear_weights(skeleton)

    def describe(weight: Any) -> Weight:
        count = weight.numel()
        trained = 0 if settings.lora_rank else count
        master, state = kept * trained * (kept != dtype.itemsize), round(moments * trained)
        return Weight(
            count, count * dtype.itemsize, master, kept * trained, state, places.get(weight), 1, weight in linear
        )

    described = {weight: describe(weight) for weight in skeleton.parameters()}
    return ModelStates(tuple(described.values()), _bytes(skeleton.buffers()), described.get(_head_weight(skeleton)), 0)


def _head_weight(model: Any) -> Any:
    return getattr(model.get_output_embeddings(), "weight", None)


def _linear_weights(model: nn.Module) -> set[torch.Tensor]:
    return {module.weight for module in model.modules() if isinstance(module, nn.Linear | Conv1D)}


def _bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
