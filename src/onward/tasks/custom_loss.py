"""`task: lm` with `loss_fn`. The loss is the sum of the user's function over a step's examples, by its targets."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from onward.data.records import QUESTION
from onward.engine.examples import Example, starts_of
from onward.engine.metrics import Mean
from onward.errors import InputError
from onward.models.collate import PackedBatch
from onward.settings.code import load_code
from onward.settings.schema import Settings
from onward.tasks.base import Model, Sums
from onward.tasks.lm import LanguageModelling
from onward.usercode import UserCodeError

# The planner's examples have no columns, and its tensors no values, so the user's function never sees them.
_MADE_UP: Mapping[str, Any] = {"\0made up": True}


class CustomLoss(LanguageModelling):
    keeps_columns = True
    adds_up_over_documents = False
    defers_failures = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        assert settings.loss_fn is not None
        self._function = load_code(settings.loss_fn, "loss_fn")
        if not callable(self._function.target):
            raise InputError(f"loss_fn: {self._function.name} cannot be called.", "Name a function f(logprobs, row).")

    def loss(self, model: Model, batch: PackedBatch) -> Sums:
        scores = model.score(batch)
        return Sums({"targets": self._summed(scores.logprobs, batch) + scores.router_loss})

    def evaluate(self, model: Model, batch: PackedBatch) -> Sums:
        scores = model.score(batch, accuracy=True)
        assert scores.correct is not None
        accuracy = Mean(scores.correct.sum(), batch.target_count)
        return Sums({"targets": self._summed(scores.logprobs, batch)}, {"mean_token_accuracy": accuracy})

    def _summed(self, logprobs: torch.Tensor, batch: PackedBatch) -> torch.Tensor:
        edges = itertools.pairwise(starts_of(batch.example_segments))
        parts = logprobs.split([sum(batch.segment_targets[first:stop]) for first, stop in edges])
        if self.failure is None and _MADE_UP not in batch.extras:
            try:
                return torch.stack([self._of_example(*one) for one in zip(parts, batch.extras, strict=True)]).sum()
            except UserCodeError as error:
                self.failure = error
        return -logprobs.sum()

    def _of_example(self, logprobs: torch.Tensor, extras: Mapping[str, Any]) -> torch.Tensor:
        row = {name: value for name, value in extras.items() if name != QUESTION}
        loss = self._function(logprobs.clone(), row)  # which it may change in place
        if not isinstance(loss, torch.Tensor | int | float):
            raise self._function.fault(f"returned {type(loss).__name__}", "Return one example's loss as a tensor.")
        if isinstance(loss, torch.Tensor) and loss.numel() != 1:
            advice = "Return the sum over the example's tokens, as in -logprobs.sum()."
            raise self._function.fault(f"returned a tensor of shape {list(loss.shape)}", advice)
        if isinstance(loss, torch.Tensor) and (loss.requires_grad or not logprobs.requires_grad):
            return loss.reshape(()).to(logprobs)
        if loss != 0:
            advice = "Compute it from logprobs with torch's operations, without item(), float() or detach()."
            raise self._function.fault("returned a loss that has no gradient", advice)
        return logprobs[:0].sum()

    def made_up(self, lengths: Sequence[int], supervised: float) -> list[Example]:
        return [dataclasses.replace(example, extras=_MADE_UP) for example in super().made_up(lengths, supervised)]
