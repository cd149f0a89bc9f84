"""Moves the trained weights along a direction without touching them.

Each operation is handed a substitute for the weight, which lives no longer than the operation's need of it. So tied
weights and those read outside their module are covered, and there is nothing to put back.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from onward.methods.directions import Directions

_SEQUENCES = frozenset((list, tuple))
_VIEW_ATTRIBUTES = ("T", "mT", "H", "mH", "real")
_QUESTIONS = ("size", "dim", "numel", "stride", "element_size", "data_ptr", "is_contiguous", "is_floating_point")
# Backprop takes a detached weight for a constant, and so must an estimate of its gradient.
_UNMOVED = frozenset((*_QUESTIONS, "__len__", "__hash__", "__set__", "detach"))


class Substitution(TorchFunctionMode):
    def __init__(self, directions: Directions, step: int, number: int) -> None:
        super().__init__()
        self._directions, self._step, self._number = directions, step, number
        self._names = {id(weight): name for name, weight in directions.weights.items()}

    def substitute(self, weight: torch.Tensor, direction: torch.Tensor) -> torch.Tensor:
        """May use up `direction`."""
        raise NotImplementedError

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (self._holds_weight(args) or (kwargs and self._holds_weight(kwargs.values()))) and _uses_values(function):
            # A lookup gives the padding row no gradient, even where a tied output layer does.
            fixed_row = kwargs.get("padding_idx") if function is functional.embedding else None
            args = self._moved(args, fixed_row)
            kwargs = {key: self._moved(value, fixed_row) for key, value in kwargs.items()}
        return self.call(function, args, kwargs)

    def _holds_weight(self, values: Any) -> bool:
        for value in values:
            if id(value) in self._names or (type(value) in _SEQUENCES and self._holds_weight(value)):
                return True
        return False

    def _moved(self, value: Any, fixed_row: int | None) -> Any:
        if type(value) in _SEQUENCES:
            return type(value)(self._moved(item, fixed_row) for item in value)
        if id(value) not in self._names:
            return value
        direction = self._directions.part(self._step, self._number, self._names[id(value)])
        if fixed_row is not None:
            direction[fixed_row] = 0
        return self.substitute(value.detach(), direction)


def _uses_values(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return getattr(function.__self__, "__name__", "") in _VIEW_ATTRIBUTES
    return name not in _UNMOVED
