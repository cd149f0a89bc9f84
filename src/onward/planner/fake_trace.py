"""Runs a micro-batch through a fake model, and reads its memory from the tensors that come and go."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from onward import compat
from onward.memory.storage_tracker import AllocationSite, StorageTracker
from onward.memory.storages import plain_tensors
from onward.models.accelerator import accelerator_of
from onward.models.fast.layout import Layout
from onward.planner.activations import ActivationMemory
from onward.planner.batch_shapes import MicroBatchShape
from onward.planner.failures import Untraceable
from onward.planner.fake_model import FakeModel

_MOST_OPERATIONS = 40_000  # a recurrence that steps through the tokens in Python would take minutes
_FP32 = 4
_FLASH_PADDING = 128  # tokens for each segment
_NOWHERE = AllocationSite(0, "", "", "")


class OperationTally:
    """The bytes of the tensors that were made within `counting`, and their peak since it was last asked."""

    def __init__(self, *, deterministic: bool = True) -> None:
        self._is_deterministic = deterministic
        self._tracker = StorageTracker(torch.device("meta"), keep_changes=False)
        self._peak = self._operations = 0

    @property
    def live(self) -> int:
        self._tracker.settle()
        return self._tracker.live_bytes

    def take_peak(self) -> int:
        peak, self._peak = self._peak, self.live
        return max(peak, self._peak)

    def counting(self) -> Any:
        return compat.dispatch_mode(self._count)

    def _count(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = _run_operator(func, args, kwargs)
        if func.namespace == "prim" or func.is_view:
            return result
        self._operations += 1
        if self._operations > _MOST_OPERATIONS:
            raise Untraceable(f"a micro-batch takes more than {_MOST_OPERATIONS:,} operations")
        arguments = list(plain_tensors((args, kwargs)))
        older = {id(tensor.untyped_storage()) for tensor in arguments}
        for tensor in plain_tensors(result):
            if id(tensor.untyped_storage()) not in older:
                self._tracker.see(tensor, "activations", _NOWHERE)
        if compat.name_of(func) == compat.FLASH_ATTENTION_BACKWARD:
            query, key, offsets = args[1], args[2], args[6]
            sums = _flash_attention_sums(query, key, len(offsets) - 1, deterministic=self._is_deterministic)
            self._peak = max(self._peak, self.live + sums)
        self._peak = max(self._peak, self.live + _unseen_copies(func, arguments))
        return result


def _run_operator(operation: Any, args: Any, kwargs: Any) -> Any:
    if compat.name_of(operation) == compat.GROUPED_PRODUCT:  # the experts' product, whose fake kernel knows only bf16
        return operation(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0].dtype)
    return operation(*args, **kwargs)


def _unseen_copies(operation: Any, arguments: list[torch.Tensor]) -> int:
    """Some of a CPU's kernels first copy their arguments, to one dtype or layout, out of any dispatch mode's sight."""
    if operation.namespace == "mkldnn":
        return 0 if arguments[0].is_contiguous() else arguments[0].nbytes
    floats = [tensor for tensor in arguments if tensor.is_floating_point() and tensor.dim()]
    if len({tensor.dtype for tensor in floats}) < 2 or torch.Tag.pointwise not in operation.tags:
        return 0
    size = max(tensor.element_size() for tensor in floats)
    return sum(size * t.numel() for t in floats if t.element_size() < size and t.device.type == "cpu")


def _flash_attention_sums(query: torch.Tensor, key: torch.Tensor, segments: int, *, deterministic: bool) -> int:
    """The queries' gradient in fp32, once for each split of the deterministic form, and the keys' for every head."""
    tokens, heads, size = query.shape
    splits = math.ceil(accelerator_of(query.device).multiprocessors / (segments * heads)) if deterministic else 1
    for_keys = 2 * len(key) * heads * size * key.element_size() * (key.shape[1] < heads)
    return splits * (tokens + _FLASH_PADDING * segments) * heads * size * _FP32 + for_keys


def _hidden_states(values: Any) -> torch.Tensor:
    """The first tensor among a block's arguments or results."""
    for tensor in plain_tensors(values):
        return tensor
    raise Untraceable("a block takes or gives no tensor")


class _Stages:
    """Hooks that divide a micro-batch into its blocks and what lies outside them."""

    def __init__(self, tally: OperationTally) -> None:
        self._tally = tally
        self.kept: Counter[int] = Counter()
        self.block_input = self.block_rise = self.outside_peak = self.tail = 0
        self.after_the_loss: int | None = None
        self._stage, self._began_at, self._last_exit = "outside", 0, 0
        self._layout: Layout | None = None  # held through the backward pass, as a recomputed block holds it

    def _live_without_masks(self) -> int:
        """The first block that needs a mask makes it, but all share it, and recomputing that block does not free it."""
        masks = self._layout.masks.values() if self._layout else ()
        return self._tally.live - sum(mask.nbytes for mask in masks)

    def begin(self, stage: str) -> None:
        peak, live = self._tally.take_peak(), self._tally.live
        if self._stage == "backward":
            self.block_rise = max(self.block_rise, peak - self._began_at)
        elif self._stage == "forward":
            self.block_rise = max(self.block_rise, peak - live)
        elif self._stage == "tail" and stage == "end":
            self.tail = peak
        else:
            self.outside_peak = max(self.outside_peak, peak)
        if stage == "backward" and self.after_the_loss is None:
            self.after_the_loss = live
        self._stage, self._began_at = stage, live

    def enter_block(self, place: int, module: Any, args: Any, kwargs: Any) -> None:
        self.begin("forward")
        if place == 0:
            hidden = _hidden_states((args, kwargs))
            self.block_input += hidden.nbytes
            self._layout = kwargs.get("layout")
            self._last_exit = self._live_without_masks()
            self._when_reached(hidden, "tail")

    def leave_block(self, place: int, module: Any, args: Any, output: Any) -> None:
        self.begin("outside")
        # From exit to exit, since a block's input is freed only after it has returned.
        live = self._live_without_masks()
        self.kept[place] += max(0, live - self._last_exit)
        self._last_exit = live
        self._when_reached(_hidden_states(output), "backward")

    def _when_reached(self, tensor: torch.Tensor, stage: str) -> None:
        if tensor.requires_grad:
            tensor.register_hook(lambda gradient: self.begin(stage))


def trace_training(fake_model: FakeModel, shape: MicroBatchShape) -> ActivationMemory:
    tally, objective = OperationTally(deterministic=fake_model.is_deterministic), fake_model.train_state.objective
    stages = _Stages(tally)
    with contextlib.ExitStack() as exits:
        for place, block in fake_model.blocks.items():
            enter, leave = (functools.partial(hook, place) for hook in (stages.enter_block, stages.leave_block))
            exits.enter_context(block.register_forward_pre_hook(enter, with_kwargs=True))
            exits.enter_context(block.register_forward_hook(leave))
        with fake_model.running(), tally.counting():
            loss = objective(fake_model.batch(shape), 1.0)
            held = tally.live
            loss.scaled.backward()
            stages.begin("end")
    return ActivationMemory(
        kept=tuple(stages.kept[place] for place in fake_model.stands_for),
        block_input=stages.block_input,
        outside=max(0, held - stages.kept.total()),
        block_rise=stages.block_rise + max(0, (stages.after_the_loss or 0) - held),
        loss_rise=max(0, stages.outside_peak - held),
        tail=stages.tail,
    )


def trace_forward_only(fake_model: FakeModel, shape: MicroBatchShape) -> ActivationMemory:
    """Nothing is kept for a backward pass, so the depth of the model does not matter."""
    peak = peak_of(fake_model, lambda: fake_model.train_state.method.accumulate(fake_model.batch(shape), 1.0, 1))
    return ActivationMemory((0,) * len(fake_model.stands_for), 0, 0, peak, 0, 0)


def trace_evaluation(fake_model: FakeModel, shape: MicroBatchShape) -> int:
    objective = fake_model.train_state.objective.eval()
    try:
        return peak_of(fake_model, torch.no_grad()(lambda: objective(fake_model.batch(shape), 1.0)))
    finally:
        objective.train()


def peak_of(fake_model: FakeModel, work: Callable[[], object]) -> int:
    tally = OperationTally()
    with fake_model.running(), tally.counting():
        work()
    return tally.take_peak()
