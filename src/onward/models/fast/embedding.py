"""An embedding that adds its gradient straight into the fp32 sum."""

import functools
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from onward.models.mixed_precision import gradient_sum_of
from onward.models.patches import Patches
from onward.models.row_sums import add_rows


class _Embedding(torch.autograd.Function):
    """Autograd would make a dense gradient as large as the table, for the few rows that a micro-batch touches."""

    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, ids: torch.Tensor, padding_index: int | None) -> torch.Tensor:
        ctx.weight, ctx.ids, ctx.padding_index = weight, ids.flatten(), padding_index
        return functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None, None]:
        rows = gradient.reshape(len(ctx.ids), -1).float()
        if ctx.padding_index is not None:
            rows = rows.masked_fill((ctx.ids == ctx.padding_index)[:, None], 0)
        total = gradient_sum_of(ctx.weight)
        assert total is not None
        add_rows(total, ctx.ids, rows)
        return None, None, None


class _EmbeddingInPlace(TorchFunctionMode):
    """A mode, so that a subclass keeps its own forward, which may scale the rows."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.embedding and gradient_sum_of(args[1]) is not None:
            return _Embedding.apply(args[1], args[0], kwargs["padding_idx"])
        return function(*args, **kwargs or {})


def _embed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    with _EmbeddingInPlace():
        return forward(*args, **kwargs)


def add_embedding_gradients_in_place(decoder: nn.Module, patches: Patches) -> None:
    for module in decoder.modules():
        if isinstance(module, nn.Embedding) and module.weight.requires_grad and module.max_norm is None:
            patches.add(module, "forward", functools.partial(_embed, module.forward))
