"""Tensors and modules that FSDP2 has sharded, without importing it where there are none."""

from typing import Any

import torch
from torch import nn

from onward import compat


def is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "placements")  # a DTensor, whose module takes long to import


def local_part(tensor: Any) -> tuple[torch.Tensor, tuple[int, ...]]:
    """This rank's part of a tensor, and where in the whole it begins."""
    if not is_sharded(tensor):
        return tensor.detach(), (0,) * tensor.dim()
    return tensor.detach().to_local(), compat.shard_offsets(tensor)


def zeros_by_row(tensor: Any, columns: int, dtype: torch.dtype) -> torch.Tensor:
    """A matrix with a row for each of the tensor's, on the rank that has that row."""
    local = local_part(tensor)[0]
    zeros = local.new_zeros((len(local), columns), dtype=dtype)
    if not is_sharded(tensor):
        return zeros
    from torch.distributed.tensor import DTensor

    shape = torch.Size((len(tensor), columns))
    return DTensor.from_local(zeros, tensor.device_mesh, tensor.placements, shape=shape, stride=(columns, 1))


def sum_sharded_gradients(model: nn.Module) -> None:
    """FSDP averages over the ranks by default, but each micro-batch's weight is already its share of the whole step."""
    from torch.distributed.fsdp import FSDPModule

    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
