"""The model as the run began, from a copy of only those parameters that train."""

import contextlib
from collections.abc import Iterator
from typing import Any

from onward.distributed.dtensor import local_part


class InitialWeights:
    """Make it before a checkpoint is restored. Every launch builds the same model, so the copy is never stored."""

    def __init__(self, model: Any) -> None:
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._others = [local_part(parameter)[0].clone() for parameter in self._parameters]

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        self._exchange()
        try:
            yield
        finally:
            self._exchange()

    def _exchange(self) -> None:
        """Values and not storages, which FSDP and the optimizer hold on to."""
        for parameter, other in zip(self._parameters, self._others, strict=True):
            own = local_part(parameter)[0]
            held = own.clone()
            own.copy_(other)
            other.copy_(held)
