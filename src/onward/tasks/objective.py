"""Joins a task to a model: from a micro-batch to the one number whose gradient is wanted."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import nn

from onward.engine.examples import Example
from onward.engine.metrics import Mean, of_source
from onward.engine.protocols import Loss
from onward.models.collate import Batch, PackedBatch
from onward.models.scores import Scorer
from onward.settings.tasks import TASK_SETTINGS
from onward.tasks.base import CrossEntropy, Task


class Objective(nn.Module):
    """FSDP's root unit. All use of the model happens within its call, since the head's weight is gathered for that."""

    def __init__(self, scorer: Scorer, task: Task) -> None:
        super().__init__()
        self.model, self.scorer, self.task = scorer.model, scorer, task

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.model.train(mode and TASK_SETTINGS[self.task.settings.task].has_dropout)
        return self

    def collate(self, examples: Sequence[Example], divisors: Mapping[str, float] | None = None) -> Batch:
        """`divisors` are the step's. By default the examples are taken for a whole step."""
        return dataclasses.replace(self.scorer.collate(examples), divisors=divisors or self.count(examples))

    def count(self, examples: Sequence[Example]) -> dict[str, float]:
        return add_counts([self.task.count(example) for example in examples])

    def forward(self, batch: Batch, scale: float = 1.0, *, ask: Callable[[Scorer, Any], Any] | None = None) -> Any:
        """The task's `Loss`, or else the result of `ask`."""
        if ask:
            return ask(self.scorer, batch)
        sums = (self.task.loss if self.training else self.task.evaluate)(self.scorer, batch)
        first_divisor = next(iter(batch.divisors.values()))
        scaled, summed, metrics = [], [], dict(sums.metrics)

        def log_by_source(losses: torch.Tensor) -> None:
            assert isinstance(batch, PackedBatch)
            metrics.update({of_source(name, "loss"): Mean(*own) for name, own in batch.sum_by_source(losses).items()})

        on_losses = log_by_source if isinstance(batch, PackedBatch) and batch.sources else None
        for name, term in sums.terms.items():
            share = first_divisor / batch.divisors[name] if batch.divisors[name] else 0.0
            if isinstance(term, CrossEntropy):
                with_gradient, value = self.scorer.scaled_cross_entropy(batch, term.weights, scale * share, on_losses)
            else:
                with_gradient, value = term * (scale * share), term.detach()
            scaled.append(with_gradient)
            summed.append(value if share == 1 else value * share)
        return Loss(_total(scaled), _total(summed), metrics)


def add_counts(counts: Sequence[Mapping[str, float]]) -> dict[str, float]:
    total: dict[str, float] = {}
    for one in counts:
        for name, count in one.items():
            total[name] = total.get(name, 0) + count
    return total


def _total(terms: list[torch.Tensor]) -> torch.Tensor:
    return sum(terms[1:], terms[0])
