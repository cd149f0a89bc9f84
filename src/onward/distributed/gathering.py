"""Holds a sharded model whole for a while, so that many calls cost one gather."""

import contextlib
from collections.abc import Iterator

from torch import nn
from torch.distributed.fsdp import FSDPModule


@contextlib.contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """For the blocks, in the dtype that they compute in. Enter it within a call of the root, which gathers the rest."""
    units = [module for module in model.modules() if isinstance(module, FSDPModule)]
    for unit in units:
        unit.set_reshard_after_forward(False, recurse=False)
        unit.unshard()
    try:
        yield
    finally:
        for unit in units:
            unit.set_reshard_after_forward(True, recurse=False)
            unit.reshard()
