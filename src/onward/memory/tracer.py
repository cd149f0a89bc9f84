"""Follows the memory of live tensors through a block of code, operation by operation."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from onward import compat
from onward.errors import InputError
from onward.memory.module_tracker import ModuleTracker, in_backward, is_storing_gradient
from onward.memory.storage_tracker import KINDS, AllocationSite, Block, StorageTracker
from onward.memory.storages import copies_within, plain_tensors, reporting_resizes, tensors_alive
from onward.memory.trace import LiveTensor, MemoryTrace

Tensors = Mapping[str, Any] | Iterable[Any]
_MODEL_PHASES = ("forward", "backward", "recompute")


class MemoryTracer:
    """`peak_bytes` is the most that live tensors took within the block, with those that were alive before it.

    `model` gives the names of modules, weights and gradients; `optimizer` gives its state, and the ends of steps.
    `kinds` names more tensors, as in `{"masters": tensors}`: a list, a dict by name, or a function that returns one,
    which is asked again after each phase. Of the rest, what a micro-batch makes is `activations`, and all else `other`.
    `rows` keeps a row for each operation, which `write` needs; by default it does so if there is a `model`.

    One device is counted: that of the named tensors, or else the GPU if it is in use. With fake or meta tensors,
    only those that are named, used or made within the block count.
    """

    def __init__(
        self,
        model: torch.nn.Module | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        kinds: Mapping[str, Tensors | Callable[[], Tensors]] | None = None,
        rows: bool | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        if unknown := set(kinds or ()) - set(KINDS):
            raise InputError(f"MemoryTracer: {min(unknown)!r} is not a kind of tensor.", f"Use: {', '.join(KINDS)}.")
        self.step = 1
        self._model, self._optimizer, self._device = model, optimizer, device
        self._kinds = {
            kind: list(given) if isinstance(given, Iterator) else given for kind, given in (kinds or {}).items()
        }
        self._keeps_rows = model is not None if rows is None else rows
        self._rows: list[tuple[AllocationSite, int]] = []
        self._samples: list[int] = []
        self._modules = ModuleTracker(self._sample)
        self._phase: str | None = None
        self._last_phase = ""
        self._tracker = StorageTracker(torch.device("cpu"), keep_changes=False)
        self._exits = contextlib.ExitStack()

    @property
    def peak_bytes(self) -> int:
        return self._tracker.peak_bytes

    @property
    def peak_by_kind(self) -> dict[str, int]:
        totals = dict.fromkeys(KINDS, 0)
        for block, size in self._tracker.at_peak().items():
            totals[block.kind] += size
        return totals

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Name a part of the step. Forward, backward, recomputation and the optimizer are told apart without it."""
        outer, self._phase = self._phase, name
        try:
            yield
        finally:
            self._phase = outer
            self._name_tensors()

    def write(self, folder: str | os.PathLike[str]) -> None:
        """After the block: memory_trace.csv, memory_utilization.csv and report.html. Later ranks add their number."""
        from onward.memory.output import write_files

        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        write_files(trace_of(self), Path(folder), torch.distributed.get_rank() if distributed else 0)

    def __enter__(self) -> "MemoryTracer":
        self._tracker = StorageTracker(self._choose_device(), keep_changes=self._keeps_rows)
        self._rows, self._samples = [], []
        start = AllocationSite(self.step, "start", "", "")
        self._name_tensors(start)
        if self._tracker.device.type != "meta":
            for tensor in plain_tensors(tensors_alive()):
                self._see_argument(tensor, start)
        self._add_row(start)
        with contextlib.ExitStack() as exits:
            exits.callback(self._tracker.close)
            exits.callback(self._name_tensors)
            exits.enter_context(reporting_resizes(self._resized))
            if self._model is not None:
                exits.enter_context(self._modules.following(self._model))
            if self._optimizer is not None:
                exits.enter_context(self._optimizer.register_step_pre_hook(self._begin_update))
                exits.enter_context(self._optimizer.register_step_post_hook(self._end_update))
            exits.enter_context(compat.dispatch_mode(self._run))
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._exits.close()

    def _choose_device(self) -> torch.device:
        if compat.active_fake_mode():
            return torch.device("meta")
        if self._device is not None:
            return torch.device(self._device)
        storages = [tensor.untyped_storage() for _, _, value in self._named() for tensor in plain_tensors(value)]
        if storages:
            return max(storages, key=lambda storage: storage.nbytes()).device
        return torch.device("cuda") if torch.cuda.is_initialized() else torch.get_default_device()

    def _named(self) -> Iterator[tuple[str, str, Any]]:
        """Kind, name and tensors. The first kind given for a storage holds."""
        for kind, source in self._kinds.items():
            given = source() if callable(source) else source
            pairs = given.items() if isinstance(given, Mapping) else (("", tensor) for tensor in given)
            yield from ((kind, name, value) for name, value in pairs)
        names = {weight: name for name, weight in self._model.named_parameters()} if self._model is not None else {}
        yield from (("weights", name, weight) for weight, name in names.items())
        yield from (("gradients", name, weight.grad) for weight, name in names.items() if weight.is_leaf)
        if self._model is not None:
            yield from (("weights", name, buffer) for name, buffer in self._model.named_buffers())
        if self._optimizer is not None:
            for weight in (weight for group in self._optimizer.param_groups for weight in group["params"]):
                name = names.get(weight, "")
                yield "masters" if names else "weights", name, weight
                yield "gradients", name, weight.grad
                yield "optimizer", name, self._optimizer.state.get(weight)

    def _name_tensors(self, place: AllocationSite | None = None) -> None:
        place = place or AllocationSite(self.step, self._last_phase, "", "")
        for kind, name, value in self._named():
            for tensor in plain_tensors(value):
                block = self._tracker.see(tensor, kind, place)
                if block is not None and not block.is_named:
                    block.kind, block.name, block.is_named = kind, name, True

    def _begin_update(self, *_: Any) -> None:
        self._name_tensors()
        self._phase = self._phase or "optimizer"

    def _end_update(self, *_: Any) -> None:
        self._name_tensors()
        self._phase = None if self._phase == "optimizer" else self._phase
        self.step += 1

    def _place(self, operation: str) -> AllocationSite:
        phase = self._phase or "forward"
        if in_backward():
            phase = "recompute" if self._modules.in_forward else "backward"
        if phase != self._last_phase:
            if self._last_phase == "backward" and phase != "recompute":
                self._name_tensors()  # new gradients may be gone before the optimizer's turn
            self._last_phase = phase
        return AllocationSite(self.step, phase, self._modules.module(), operation)

    def _run(self, operation: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(map(compat.wraps_other_tensors, types)):
            return NotImplemented  # the wrapper runs first, and its operations on the local parts come back here
        if operation.namespace in ("prim", "profiler"):
            return operation(*args, **kwargs)
        place = self._place(operation.overloadpacket.__name__)
        # Tensors that torch.tensor or NumPy filled are first seen as arguments.
        for tensor in plain_tensors((args, kwargs)):
            block = self._see_argument(tensor, place)
            if block is not None and block.kind == "activations":
                block.kind = _kind_by_use(operation, place)
        kind = "activations" if place.phase in _MODEL_PHASES else "other"
        result = operation(*args, **kwargs)
        self._tracker.settle()
        copies = copies_within(operation, args)
        for tensor in plain_tensors((result, copies)):
            self._tracker.see(tensor, kind, place)
        self._add_row(place)
        return result

    def _see_argument(self, tensor: torch.Tensor, place: AllocationSite) -> Block | None:
        block = self._tracker.see(tensor, "other", place)
        if block is not None and not block.is_named and isinstance(tensor, torch.nn.Parameter):
            block.kind = "weights"  # such as those that FSDP has gathered
        return block

    def _resized(self, storage: torch.UntypedStorage) -> None:
        place = self._place("resize_storage")
        if self._tracker.resized(storage, place):
            self._add_row(place)

    def _add_row(self, place: AllocationSite) -> None:
        if self._keeps_rows:
            self._rows.append((place, self._tracker.count))

    def _sample(self) -> None:
        if self._keeps_rows:
            self._tracker.settle()
            self._samples.append(self._tracker.live_bytes)


def trace_of(tracer: MemoryTracer) -> MemoryTrace:
    """What `write` writes. It is not a method, since those are public and a MemoryTrace is not."""
    if not tracer._rows:
        raise InputError(
            "This MemoryTracer has kept no rows.", "Give it model=... or rows=True, and run the code in its block."
        )
    alive = [
        LiveTensor(size, block.kind, block.name, block.shape, str(block.dtype).removeprefix("torch."), block.origin)
        for block, size in tracer._tracker.at_peak().items()
    ]
    places, counts = zip(*tracer._rows, strict=True)
    by_kind = tracer._tracker.replay(counts)
    return MemoryTrace(
        places=places,
        by_kind=by_kind,
        samples=tracer._samples or by_kind.sum(axis=1).tolist(),  # without a model there are no layers
        peak_place=tracer._tracker.peak_place,
        at_peak=sorted(alive, key=lambda tensor: -tensor.size),
    )


def _kind_by_use(operation: Any, place: AllocationSite) -> str:
    """Of a tensor that a micro-batch made, and that this operation now takes."""
    if operation.namespace == "c10d":
        return "other"  # a buffer for sending to other ranks
    return "gradients" if place.phase == "backward" and is_storing_gradient() else "activations"
