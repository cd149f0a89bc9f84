"""Loads a run's micro-batches, and remembers how far it has come."""

import contextlib
import copy
import functools
import itertools
import multiprocessing
import os
import pickle
import threading
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader, Dataset

from onward import compat, signals
from onward.distributed.world import World
from onward.engine import rng
from onward.engine.microbatch import BatchSplitter, MicroBatchPlan, without
from onward.engine.sampler import Sampler
from onward.engine.seeds import derive_seed
from onward.errors import InputError


@dataclass(frozen=True)
class MicroBatch:
    """The examples of one forward and backward pass on one rank."""

    batch: Any
    weight: float  # its share of the step over all ranks; 0 if it only keeps the ranks in step
    last: bool  # of its step: time for the optimizer
    step: int  # the step that it belongs to, from 1
    epoch: int  # from 0
    indices: tuple[int, ...]  # of its examples in the dataset
    first: bool = False  # of its step; false for the first one after a resume within a step


@dataclass
class _Counters:
    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in vars(self)})


@dataclass
class Clock(_Counters):
    step: int = 0  # steps done
    passes: int = 0  # micro-batches done of the next step, under the name that checkpoints store
    finished: bool = False  # by `Run.finish`: the step in progress, if any, is the last


@dataclass
class Cursor(_Counters):
    """Counts consumed examples, never prefetched ones."""

    position: int = 0  # in the order, of the step's first example
    done: list[int] = field(default_factory=list)  # places within the step
    targets: float = 0.0  # of the whole step, over all ranks


@dataclass(frozen=True)
class PlannedMicroBatch:
    draws: tuple[tuple[int, int], ...]  # (epoch, index) of this rank's examples
    idle: bool
    places: tuple[int, ...]  # within the step, of all ranks' examples
    last: bool
    step_start: int
    step_end: int


@dataclass(frozen=True)
class LoadedMicroBatch:
    plan: PlannedMicroBatch
    batch: Any
    targets: float


@dataclass(frozen=True)
class _MicroBatchLoader(Dataset[tuple[PlannedMicroBatch, Any, Any]]):
    dataset: Any
    seed: int
    collate: Callable[[list[Any]], Any]
    measure: Callable[[list[Any]], Any]  # gives the examples' targets, or what they are counted from later

    def __getitem__(self, plan: PlannedMicroBatch) -> tuple[PlannedMicroBatch, Any, Any]:
        examples = []
        with rng.preserved(host_only=True):
            for epoch, index in plan.draws:
                rng.seed_host(derive_seed(self.seed, "example", epoch, index))
                examples.append(self.dataset[index])
            measured = self.measure([] if plan.idle else examples)  # first, since collating may change them
            return plan, self.collate(examples), measured


class BatchStream(Protocol):
    """Gives the loop a run's micro-batches."""

    @property
    def order(self) -> Sampler: ...

    @property
    def batch_size(self) -> int: ...

    def repeats_rows_after(self, step: int) -> bool:
        """Whether the next step takes the same rows again, so that this one has left the position where it was."""

    def micro_batches(self, cursor: Cursor, steps: range, world: World) -> Generator[LoadedMicroBatch, None, None]:
        """Gives the micro-batches of `steps`, counted from 1. At each step's start, it sets `cursor.targets`."""


def remaining_micro_batches(
    plan: MicroBatchPlan, done: Collection[int], draws: Sequence[tuple[int, int]], span: tuple[int, int], world: World
) -> Iterator[PlannedMicroBatch]:
    """This rank's column of a step's split. `span` has the step's first and last position in the order."""
    left = without(plan, set(done))
    for number, groups in enumerate(left, start=1):
        places, own = tuple(itertools.chain(*groups)), groups[world.rank]
        # A rank with no example of its own repeats another's, to stay in step.
        own_draws = tuple(draws[place] for place in own or places[-1:])
        yield PlannedMicroBatch(own_draws, not own, places, number == len(left), *span)


@dataclass(frozen=True)
class DatasetStream:
    """For a custom loop: a map-style dataset, whose examples workers may load ahead."""

    dataset: Any
    order: Sampler
    batch_size: int
    split: BatchSplitter
    collate: Callable[[list[Any]], Any]
    count: Callable[[Any], Any] | None = None
    num_workers: int = 0
    pin_memory: bool = False

    def repeats_rows_after(self, step: int) -> bool:
        return False

    def micro_batches(self, cursor: Cursor, steps: range, world: World) -> Generator[LoadedMicroBatch, None, None]:
        with self._loading(self._plans(cursor.position, set(cursor.done), len(steps), world)) as loaded:
            for _, group in itertools.groupby(loaded, key=lambda item: item.plan.step_start):
                if self.count is None:
                    for item in group:
                        cursor.targets = item.plan.step_end - item.plan.step_start
                        yield item
                    continue
                # The divisor must be known before the first backward pass, so the whole step is loaded first.
                items = list(_up_to_last(group))
                if not cursor.done:
                    cursor.targets = sum(world.gather(sum(item.targets for item in items)))
                yield from items

    def _plans(self, position: int, done: set[int], steps: int, world: World) -> Iterator[PlannedMicroBatch]:
        for _ in range(steps):
            end = self.order.step_end(position, self.batch_size)
            epochs, indices = (numbers.tolist() for numbers in self.order.draws(position, end))
            plan = self.split([1] * len(indices), world.size)
            yield from remaining_micro_batches(
                plan, done, list(zip(epochs, indices, strict=True)), (position, end), world
            )
            position, done = end, set()

    @contextlib.contextmanager
    def _loading(self, plans: Iterator[PlannedMicroBatch]) -> Iterator[Iterator[LoadedMicroBatch]]:
        count = functools.partial(_count_targets, self.count)
        counts_here = self.num_workers > 0 and not _reaches_workers(count)
        loader = DataLoader(
            _MicroBatchLoader(self.dataset, self.order.seed, self.collate, copy.deepcopy if counts_here else count),
            sampler=plans,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=self.num_workers,
            pin_memory=self.pin_memory,
            worker_init_fn=_start_worker,
            generator=torch.Generator(),  # or the loader draws from the global one
        )
        with signals.deferred():
            iterator = iter(loader)
        try:
            yield (
                LoadedMicroBatch(plan, batch, count(sent) if counts_here else sent) for plan, batch, sent in iterator
            )
        finally:
            # At exit Python would end the workers by SIGTERM, which they ignore.
            if self.num_workers:
                compat.shut_down_workers(iterator)


def _count_targets(count: Callable[[Any], Any] | None, examples: list[Any]) -> float:
    return sum(float(count(example)) for example in examples) if count else len(examples)


def _reaches_workers(function: Callable[..., Any]) -> bool:
    """Workers that are not forked, as on macOS and from Python 3.14 on, get it by pickle, which takes no lambda."""
    if multiprocessing.get_start_method() == "fork":
        return True
    try:
        pickle.dumps(function)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True


def _up_to_last(items: Iterator[LoadedMicroBatch]) -> Iterator[LoadedMicroBatch]:
    for item in items:
        yield item
        if item.plan.last:
            return


def _unchanged(item: Any) -> Any:
    return item


def _start_worker(worker: int) -> None:
    signals.ignore()
    threading.Thread(target=_leave_with_parent, daemon=True).start()


def _leave_with_parent() -> None:
    """After a SIGKILL, a worker could wait for ever to hand over its batch, deaf to SIGTERM as it is."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def check_map_style(dataset: Any) -> None:
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise InputError(
            f"run.batches needs a dataset with len() and [i], which a {type(dataset).__name__} does not offer.",
            "Pass the map-style dataset itself, not a DataLoader or an iterator.",
        )
    if len(dataset) == 0:
        raise InputError("The dataset is empty.", "Give run.batches at least one example.")
