"""What a model gives a task: scores of the target tokens, of which a loss is a plain function."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from onward.engine.examples import Example, targets_by_segment
from onward.models.collate import Batch, pack
from onward.models.patches import Patches
from onward.models.token_rows import read_rows_beside_tables

Places = slice | torch.Tensor  # among a batch's targets
Logits = Callable[[Places], torch.Tensor]  # in fp32
OnLosses = Callable[[torch.Tensor], None]  # is given each target's cross-entropy, detached, for the log


class Scores(NamedTuple):
    """One value for each target of the batch, in its order. All but `correct` and `statistics` have gradients."""

    logprobs: torch.Tensor
    correct: torch.Tensor | None = None
    entropy: torch.Tensor | None = None
    divergence: torch.Tensor | None = None
    statistics: torch.Tensor | None = None  # two columns: the entropy, and the mean of the logits
    router_loss: torch.Tensor | float = 0.0  # for the whole batch: each document's, times its targets


@dataclass(frozen=True)
class ScoreRequest:
    """Which scores to compute beside the log-probabilities."""

    temperature: float = 1.0
    accuracy: bool = False
    entropy: bool = False
    statistics: bool = False  # for the log; unlike `entropy`, they need no second sweep and no whole rows
    teacher: Logits | None = None  # asks for the divergence from these logits
    beta: float = 0.0  # 0 for the forward KL divergence, 1 for the reverse one, and between them Jensen-Shannon's

    def __post_init__(self) -> None:
        if not self.temperature > 0:
            raise ValueError(f"Scores need a temperature above 0, and were asked for at {self.temperature}.")
        if not 0 <= self.beta <= 1:
            raise ValueError(f"A divergence needs a beta from 0 to 1, and was asked for with {self.beta}.")


class Scorer(ABC):
    """Calls a transformers model on a batch. It owns no loss."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.patches = Patches()
        read_rows_beside_tables(model, self.patches)

    def collate(self, examples: Sequence[Example]) -> Batch:
        return pack(examples)

    def score(self, batch: Any, **request: Any) -> Scores:
        """The keywords are the fields of `ScoreRequest`."""
        return self._score(batch, ScoreRequest(**request))

    @abstractmethod
    def _score(self, batch: Any, request: ScoreRequest) -> Scores: ...

    @abstractmethod
    def logits(self, batch: Any) -> Logits:
        """For use as another model's `teacher`."""

    def scaled_cross_entropy(
        self, batch: Any, weights: torch.Tensor | None, scale: float, on_losses: OnLosses | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The summed loss times `scale`, and the sum itself, detached. Tasks ask for this with `CrossEntropy`.

        The first may have its gradient made already, and is then right only if it reaches `backward()` unscaled.
        """
        scores = self.score(batch)
        if on_losses:
            on_losses(-scores.logprobs.detach())
        losses = -scores.logprobs if weights is None else -scores.logprobs * weights
        summed = losses.sum() + scores.router_loss
        return summed * scale, summed.detach()


def scores_from_logits(logits: torch.Tensor, targets: torch.Tensor, places: Places, request: ScoreRequest) -> Scores:
    """`places` says which of the batch's targets these are."""
    logprobs = _log_softmax(logits, request.temperature)
    divergence = None
    if request.teacher:
        teacher = request.teacher(places)
        words = min(teacher.shape[1], logits.shape[1])  # the rows that only one of them has are padding
        student = logprobs if words == logits.shape[1] else _log_softmax(logits[:, :words], request.temperature)
        divergence = _divergence(student, _log_softmax(teacher[:, :words], request.temperature), request.beta)
    return Scores(
        logprobs=-torch.nn.functional.nll_loss(logprobs, targets, reduction="none"),
        correct=logits.argmax(-1) == targets if request.accuracy else None,
        entropy=-(logprobs.exp() * logprobs).sum(-1) if request.entropy else None,
        divergence=divergence,
        statistics=_statistics(logits.detach(), logprobs.detach(), request.temperature) if request.statistics else None,
    )


def _statistics(logits: torch.Tensor, logprobs: torch.Tensor, temperature: float) -> torch.Tensor:
    entropy = -logprobs.exp().mul_(logprobs).nansum(-1)  # a word that a model rules out gives 0 times infinity
    return torch.stack([entropy, logits.mean(-1, dtype=torch.float32) / temperature], 1)


def logprob_sums(example: Example, logprobs: np.ndarray) -> list[float]:
    """Of each segment's targets, added up by torch as a loss adds them."""
    return [float(part.sum()) for part in torch.tensor(logprobs).split(targets_by_segment(example))]


def concatenated(parts: Sequence[Scores]) -> Scores:
    *per_target, router_losses = zip(*parts, strict=True)
    columns: list[Any] = [None if column[0] is None else torch.cat(column) for column in per_target]
    return Scores(*columns)._replace(router_loss=sum(router_losses))


def _log_softmax(logits: torch.Tensor, temperature: float) -> torch.Tensor:
    logits = logits.float()
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def _divergence(student: torch.Tensor, teacher: torch.Tensor, beta: float) -> torch.Tensor:
    if beta == 0:
        return _kl(teacher, student)
    if beta == 1:
        return _kl(student, teacher)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log(1 - beta))
    return beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)


def _kl(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return (first.exp() * (first - second)).sum(-1)
