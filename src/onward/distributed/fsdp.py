"""FSDP2: each rank keeps some rows of every parameter, and a block is gathered only while it runs."""

import collections
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from onward.distributed.dtensor import is_sharded, sum_sharded_gradients
from onward.distributed.world import World
from onward.errors import InputError


def own_rows(world: World, rows: int) -> slice:
    """As FSDP divides a parameter. The last ranks may get fewer rows, or none."""
    share = math.ceil(rows / world.size)
    return slice(min(rows, world.rank * share), min(rows, (world.rank + 1) * share))


def shard(
    root: nn.Module,
    blocks: Sequence[nn.Module],
    world: World,
    device: torch.device,
    dtype: torch.dtype,
    fill: Callable[[Iterable[nn.Parameter]], None],
    master_dtype: torch.dtype = torch.float32,
) -> None:
    """Moves `root` to `device`, unit by unit. `fill` gives a unit's weights their values just before it is cut up."""
    if scalars := [name for name, parameter in root.named_parameters() if parameter.dim() == 0]:
        raise InputError(f"parallel: fsdp cannot shard {scalars[0]}, which is a single number.", "Use parallel: ddp.")
    mesh = init_device_mesh(device.type, (world.size,))
    # Inputs keep their dtypes: some blocks are given rotary tables in fp32 on purpose.
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for unit in (*_self_contained(blocks, root), root):
        parameters = [parameter for parameter in unit.parameters() if not is_sharded(parameter)]
        fill(parameters)
        for parameter in parameters:
            if parameter.requires_grad:
                parameter.data = parameter.data.to(master_dtype)  # the shard is the master
        fully_shard(unit, mesh=mesh, mp_policy=policy)
    sum_sharded_gradients(root)
    root.register_forward_hook(_reshard_unless_training)


def _self_contained(blocks: Sequence[nn.Module], root: nn.Module) -> list[nn.Module]:
    """A parameter belongs to one unit, so a block that shares one with another module stays with the root."""

    def uses(module: nn.Module) -> collections.Counter[int]:
        return collections.Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))

    everywhere = uses(root)
    return [block for block in blocks if all(everywhere[key] == count for key, count in uses(block).items())]


def _reshard_unless_training(root: Any, *_: Any) -> None:
    """The root stays gathered for its backward pass, and after an evaluation none comes."""
    if not torch.is_grad_enabled():
        root.reshard()
