"""A LoRA layer as one autograd node, which adds the adapter's product into the base layer's.

peft makes the adapter's output, scales it and adds it, in three sweeps over an activation of the layer's width. Here
the scale goes on the thin side, and that output never exists by itself.
"""

import functools
from typing import Any

import torch
from torch import nn

from onward.models.fast.cpu_matmul import add_product, linear
from onward.models.patches import Patches

_PEFT_LAYERS = ("peft.tuners.lora.layer.Linear", "peft.tuners.lora.bnb.Linear4bit")


def _scaled_product(left: torch.Tensor, right: torch.Tensor, scale: float) -> torch.Tensor:
    return torch.addmm(left.new_empty(()), left, right, beta=0, alpha=scale)


def _masked(rows: torch.Tensor, mask: torch.Tensor | None, dropout: float) -> Any:
    return rows if mask is None else torch.ops.aten.native_dropout_backward(rows, mask, 1 / (1 - dropout))


class _AdaptedProduct(torch.autograd.Function):
    """`base` is a frozen linear layer, or else the output of any other kind, whose own gradient is left to autograd."""

    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, base: Any, down: torch.Tensor, up: torch.Tensor, scale: float, dropout: float
    ) -> torch.Tensor:
        dropped, mask = torch.native_dropout(rows, dropout, True) if dropout else (rows, None)
        thin = _scaled_product(dropped, down.T, scale)
        # The rows are those that the neighbouring layers save too, and what dropout leaves of them is made again.
        ctx.save_for_backward(rows, mask, thin, down, up)
        ctx.scale, ctx.dropout = scale, dropout
        if isinstance(base, torch.Tensor):
            ctx.weight = None
            return torch.addmm(base, thin, up.T)
        ctx.weight = base.weight
        return linear(rows, base.weight, base.bias).addmm_(thin, up.T)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows, mask, thin, down, up = ctx.saved_tensors
        for_thin = _scaled_product(gradient, up, ctx.scale)
        for_down, for_up = for_thin.T @ _masked(rows, mask, ctx.dropout), gradient.T @ thin
        for_rows = None
        if ctx.needs_input_grad[0]:
            for_rows = _masked(for_thin @ down, mask, ctx.dropout)
            if ctx.weight is not None:
                add_product(for_rows, gradient, ctx.weight)
        return for_rows, gradient if ctx.needs_input_grad[1] else None, for_down, for_up, None, None


def _plain_adapter(layer: Any) -> str | None:
    """The name of the layer's one adapter, if it is in use and is no variant such as DoRA."""
    names = layer.active_adapters
    if layer.disable_adapters or layer.merged or layer.lora_variant or len(names) != 1 or names[0] not in layer.lora_B:
        return None
    return names[0] if layer.lora_B[names[0]].bias is None else None


def _is_frozen_linear(base: Any) -> bool:
    return type(base) is nn.Linear and not base.weight.requires_grad and not getattr(base.bias, "requires_grad", False)


def _adapted(layer: Any, inputs: torch.Tensor) -> Any:
    name = _plain_adapter(layer) if torch.is_grad_enabled() else None
    if name is None or layer.lora_A[name].weight.dtype != inputs.dtype:
        return type(layer).forward(layer, inputs)
    rows, base, dropout = inputs.flatten(0, -2), layer.base_layer, layer.lora_dropout[name]
    outputs = _AdaptedProduct.apply(
        rows,
        base if _is_frozen_linear(base) else base(rows),
        layer.lora_A[name].weight,
        layer.lora_B[name].weight,
        layer.scaling[name],
        getattr(dropout, "p", 0.0) if dropout.training else 0.0,
    )
    return outputs.view(*inputs.shape[:-1], -1)


def add_adapters_into_products(decoder: nn.Module, patches: Patches) -> None:
    for module in decoder.modules():
        if f"{type(module).__module__}.{type(module).__name__}" in _PEFT_LAYERS:
            patches.add(module, "forward", functools.partial(_adapted, module))
