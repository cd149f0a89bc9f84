"""A step of `onward train`: its rows, what the task prepares from them, its divisors and its micro-batches."""

import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from onward.distributed.world import World
from onward.engine import rng
from onward.engine.dataloader import Cursor, LoadedMicroBatch, PlannedMicroBatch, remaining_micro_batches
from onward.engine.examples import Example, TokenizedDataset, count_targets
from onward.engine.microbatch import BatchSplitter, MicroBatchPlan
from onward.engine.sampler import Sampler
from onward.models.collate import Batch
from onward.tasks.objective import Objective, add_counts


@dataclass(frozen=True)
class Batcher:
    """Divides examples between micro-batches and ranks. Every rank calls it alike, and gets its own share."""

    objective: Objective
    split: BatchSplitter
    device: torch.device
    world: World

    def of_rows(self, source: TokenizedDataset, indices: Sequence[int]) -> "RankShare":
        """Rows that need no preparing, of which a rank loads only its own."""
        plan = self.split(source.lengths[list(indices)].tolist(), self.world.size)
        return self._share(plan, lambda place: source[indices[place]], [])

    def of_examples(self, examples: Sequence[Example]) -> "RankShare":
        learnt = [example for example in examples if count_targets(example)]
        plan = self.split([len(example.input_ids) for example in learnt], self.world.size) if learnt else []
        return self._share(plan, learnt.__getitem__, [example for example in examples if not count_targets(example)])

    def _share(
        self, plan: MicroBatchPlan, load: Callable[[int], Example], uncomputed: Sequence[Example]
    ) -> "RankShare":
        rank = self.world.rank
        own = {place: load(place) for groups in plan for place in groups[rank]}
        counts = self.world.gather(self.objective.count(list(own.values())))
        unseen = self.objective.count(uncomputed)
        divisors = add_counts([*counts, unseen])
        return RankShare(self.objective, plan, lambda place: own.get(place) or load(place), divisors, unseen)

    def batches(self, share: "RankShare") -> Iterator[tuple[Batch, list[int]]]:
        """Gives each batch with its examples' places. A rank that has run out repeats one example, with no places."""
        for groups in share.plan:
            own = groups[self.world.rank]
            yield share.collate(own or groups[0][:1]).to(self.device), own

    def prepared(self, rows: Sequence[Example], step: int | None) -> Sequence[Example]:
        was_training = self.objective.training
        self.objective.train(False)
        try:
            with torch.no_grad(), rng.preserved():
                return self.objective.task.prepare(rows, _Preparation(self, step))
        finally:
            self.objective.train(was_training)


@dataclass(frozen=True)
class RankShare:
    """One rank's view of a step, or of a part of an evaluation."""

    objective: Objective
    plan: MicroBatchPlan
    load: Callable[[int], Example]  # an example by its place
    divisors: dict[str, float]  # over all ranks
    uncomputed: dict[str, float]  # what examples without targets have added to them

    def collate(self, places: Sequence[int]) -> Batch:
        return self.objective.collate([self.load(place) for place in places], self.divisors)

    def weight(self, places: Sequence[int]) -> float:
        """What these examples add to the first divisor."""
        return first_of(self.objective.count([self.load(place) for place in places]))


def first_of(divisors: dict[str, float]) -> float:
    return next(iter(divisors.values()), 0.0)


@dataclass(frozen=True)
class _Preparation:
    _batcher: Batcher
    step: int | None

    @property
    def model(self) -> Any:
        return self._batcher.objective.model

    def logprobs(self, examples: Sequence[Example], temperature: float = 1.0) -> list[np.ndarray]:
        batcher = self._batcher
        found: dict[int, np.ndarray] = {}
        plan = batcher.split([len(example.input_ids) for example in examples], batcher.world.size)
        for groups in plan:
            own = groups[batcher.world.rank]
            batch = batcher.objective.scorer.collate([examples[place] for place in own or groups[0][:1]])
            scores = batcher.objective(
                batch.to(batcher.device), ask=lambda scorer, batch: scorer.score(batch, temperature=temperature)
            )
            if own:
                ends = list(itertools.accumulate(count_targets(examples[place]) for place in own))
                found.update(zip(own, np.split(scores.logprobs.cpu().numpy(), ends[:-1]), strict=True))
        every = {place: values for one in batcher.world.gather(found) for place, values in one.items()}
        return [every[place] for place in range(len(examples))]


@dataclass
class PreparedStep:
    """What the task made of the rows of the step in progress. A resume within the step does not make it again."""

    step: int = 0
    examples: Sequence[Example] = ()

    def state_dict(self) -> dict[str, Any]:
        examples = [{**vars(example), "extras": dict(example.extras)} for example in self.examples]
        return {"step": self.step, "examples": examples}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.examples = state["step"], [Example(**example) for example in state["examples"]]


class MicroBatchWork(NamedTuple):
    """A micro-batch of one rank."""

    batch: Batch | None  # None in a step with nothing to learn from, which still updates
    divisor: float  # the task's first, over the whole step
    weight: float  # this micro-batch's part of that
    is_idle: bool  # it only keeps this rank in step with the others, and counts for nothing


@dataclass(frozen=True)
class TaskStream:
    """Nothing is loaded ahead: a step is prepared with the weights that the step before has left."""

    source: TokenizedDataset
    order: Sampler
    batch_size: int
    batcher: Batcher
    prepared: PreparedStep = field(default_factory=PreparedStep)

    def micro_batches(self, cursor: Cursor, steps: range, world: World) -> Generator[LoadedMicroBatch, None, None]:
        for step in steps:
            span = cursor.position, self.order.step_end(cursor.position, self.batch_size)
            epochs, indices = (numbers.tolist() for numbers in self.order.draws(*span))
            share = self.share_of(step, indices)
            cursor.targets = first_of(share.divisors)
            count = sum(len(group) for groups in share.plan for group in groups)
            draws = [(epochs[0], place) for place in range(count)]
            remaining = list(remaining_micro_batches(share.plan, cursor.done, draws, span, world))
            for planned in remaining or [PlannedMicroBatch(((epochs[0], 0),), True, (), True, *span)]:
                places = [place for _, place in planned.draws]
                weight = 0.0 if planned.idle else share.weight(places)
                if planned.last:
                    self.prepared.step, self.prepared.examples = 0, ()
                    weight += first_of(share.uncomputed) * world.is_first
                work = MicroBatchWork(
                    share.collate(places) if remaining else None, cursor.targets, weight, planned.idle
                )
                yield LoadedMicroBatch(planned, work, weight)

    def probe(self) -> Batch | None:
        """One example, as the task would learn from it now."""
        examples: Sequence[Example] = [self.source[0]]
        if self.batcher.objective.task.prepares:
            examples = self.batcher.prepared(examples, None)
        learnt = [example for example in examples if count_targets(example)]
        return self.batcher.objective.collate(learnt[:1]) if learnt else None

    def share_of(self, step: int, indices: Sequence[int]) -> RankShare:
        if not self.batcher.objective.task.prepares:
            return self.batcher.of_rows(self.source, indices)
        if self.prepared.step != step:
            self.prepared.examples = self.batcher.prepared([self.source[index] for index in indices], step)
            self.prepared.step = step
        return self.batcher.of_examples(self.prepared.examples)
