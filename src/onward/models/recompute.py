"""Activation checkpointing: a block keeps only its input, and runs again in the backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def recompute_blocks(blocks: Sequence[nn.Module], count: int) -> None:
    """The first `count`: by the time that they run again, the later blocks have given their memory back."""
    for block in blocks[:count]:
        block.forward = _recomputing(block.forward)


def _recomputing(forward: Any) -> Any:
    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)

    return run
