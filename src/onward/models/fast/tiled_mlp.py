"""An MLP that takes its tokens a tile at a time, so that only one tile's wide intermediates ever exist."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from onward.models.patches import Patches

# With this many, a tile takes less than the block's attention does. More would only add launches and roundings.
TILES = 8
_FULL_SPEED_TOKENS = 1024


def dense_mlps(blocks: Sequence[nn.Module]) -> list[nn.Module]:
    """A router's loss looks at all of an example's tokens at once, so experts are left whole."""
    mlps = [getattr(block, "mlp", None) for block in blocks]
    return [mlp for mlp in mlps if mlp is not None and not hasattr(mlp, "experts")]


def tile_mlps(blocks: Sequence[nn.Module], patches: Patches) -> None:
    for mlp in dense_mlps(blocks):
        patches.wrap(mlp, functools.partial(_in_tiles, patches))


def _in_tiles(patches: Patches, forward: Callable[..., Any], hidden: torch.Tensor) -> torch.Tensor:
    _, tokens, width = hidden.shape
    tile_tokens = max(math.ceil(tokens / TILES), min(width, _FULL_SPEED_TOKENS))
    return torch.cat([patches.checkpointed(forward, tile) for tile in torch.split(hidden, tile_tokens, dim=1)], dim=1)
