"""How models, gradient methods and the trainer meet without importing each other."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import torch

from onward.engine.metrics import Metric


class SupportsBatch(Protocol):
    @property
    def tokens(self) -> int:
        """Real input tokens, never padding."""

    def to(self, device: torch.device) -> "SupportsBatch": ...


class Loss(NamedTuple):
    scaled: torch.Tensor  # `summed` times the scale: call backward() on it once, as it is
    summed: torch.Tensor  # detached; over the task's first divisor, it is this batch's share of the step's loss
    metrics: Mapping[str, Metric]


class LossFunction(Protocol):
    """A task's loss on a model. It takes the scale beforehand, so that it may form gradients as it goes."""

    def __call__(self, batch: Any, scale: float) -> Loss: ...


class Weights(Protocol):
    """The weights that train."""

    @property
    def masters(self) -> Mapping[str, torch.nn.Parameter]:
        """By name: what the optimizer updates, and whose `.grad` holds the step's gradient so far."""

    def open_gradients(self) -> None:
        """Make ready for a backward pass."""

    def gradient_sums(self) -> Mapping[torch.Tensor, torch.Tensor]:
        """The masters' open gradients, by the weight that the model computes with."""

    def settle_gradients(self) -> None:
        """Within a backward pass, add the terms that wait for their sums."""

    def drop_gradients(self) -> None: ...

    def fill_gradients(self) -> None:
        """Give a gradient of zero to every master that has none, as after a step with nothing to learn from."""

    def refresh(self) -> None:
        """Bring the weights that the model computes with up to date with the masters."""


class Optimizer(Protocol):
    def step(self, learning_rate: float, gradient_factor: float) -> None:
        """Update every master that has a gradient, with that gradient times the factor."""


class Method(Protocol):
    """Turns micro-batches into gradients."""

    @property
    def pending(self) -> Mapping[str, Any]:
        """What a save within a step must hold besides the masters' `.grad`, by name."""

    def accumulate(self, batch: SupportsBatch, scale: float, step: int) -> Loss:
        """Add the gradient of `scale` times the batch's summed loss."""

    def expect_reduce(self) -> None:
        """On every rank: at most one more micro-batch comes before `reduce`, whose sums may begin within it."""

    def reduce(self, step: int) -> float:
        """Sum over the ranks, and return the norm of the step's gradient."""

    def gradient_is_zero(self, step: int) -> bool:
        """After `reduce`: whether every element that this rank holds is 0, which a norm that underflows cannot tell."""

    def apply(self, optimizer: Optimizer, learning_rate: float, gradient_factor: float, step: int) -> None: ...

    def clear(self) -> None: ...
