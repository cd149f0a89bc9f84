"""zo: the central difference of the loss along random directions."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from onward.distributed.world import World
from onward.engine import rng
from onward.engine.protocols import Loss, LossFunction, SupportsBatch
from onward.methods.directions import Directions
from onward.methods.forward_only import ForwardOnly
from onward.methods.substitution import Substitution


class _Shifted(Substitution):
    def __init__(self, directions: Directions, step: int, number: int, distance: float) -> None:
        super().__init__(directions, step, number)
        self._distance = distance

    def substitute(self, weight: torch.Tensor, direction: torch.Tensor) -> torch.Tensor:
        return torch.add(weight, direction, alpha=self._distance, out=direction)

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if function is functional.scaled_dot_product_attention and kwargs.get("dropout_p"):
            with sdpa_kernel(SDPBackend.MATH):  # a fused kernel would draw other masks than fmad does
                return function(*args, **kwargs)
        return function(*args, **kwargs)


class ZerothOrder(ForwardOnly):
    def __init__(
        self, objective: LossFunction, directions: Directions, world: World, epsilon: float, *, in_groups: bool
    ) -> None:
        super().__init__(objective, directions, world, in_groups=in_groups)
        self.epsilon = epsilon

    def differentiate(self, batch: SupportsBatch, step: int, number: int) -> tuple[Loss, torch.Tensor]:
        with rng.preserved(), _Shifted(self.directions, step, number, self.epsilon):
            ahead = self.objective(batch, 1.0)
        with _Shifted(self.directions, step, number, -self.epsilon):
            behind = self.objective(batch, 1.0)
        middle = ahead._replace(summed=(ahead.summed + behind.summed) / 2)
        return middle, (ahead.summed - behind.summed) / (2 * self.epsilon)
