"""Whether modules are in training mode, which turns their dropout on."""

import contextlib
from collections.abc import Iterable, Iterator

from torch import nn


@contextlib.contextmanager
def preserved_modes(roots: Iterable[nn.Module]) -> Iterator[None]:
    """Module by module, since `train()` would give all the mode of their root."""
    modes = {module: module.training for root in roots for module in root.modules()}
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
