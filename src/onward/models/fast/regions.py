"""The pointwise regions of a block, and how faster kernels take their places. The products stay outside."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn


def normalise(norm: Any, hidden: torch.Tensor) -> Any:
    return type(norm).forward(norm, hidden)


def gated(activation: Any, gate: torch.Tensor, up: torch.Tensor) -> Any:
    return activation(gate) * up


def rotate(stock: Any, query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Any:
    return stock(query, key, cos, sin)


@dataclass(frozen=True)
class Kernels:
    """Each computes what the function of its name above does, on activations of (1, tokens, width)."""

    normalise: Callable[..., Any]
    gated: Callable[..., Any]
    rotate: Callable[..., Any]


def replace_regions(decoder: Any, kernels: Kernels) -> None:
    """In place, so that names, hooks and sharding stay as they are."""
    for module in decoder.modules():
        if type(module).__name__.endswith("RMSNorm"):
            module.forward = functools.partial(_norm_forward, kernels, module)
        elif all(hasattr(module, name) for name in ("gate_proj", "up_proj", "down_proj", "act_fn")):
            module.forward = functools.partial(_mlp_forward, kernels, module)
    if hasattr(decoder, "rotary_emb"):
        _replace_rotary(decoder.rotary_emb, kernels)


def _applies(hidden: torch.Tensor) -> bool:
    """Evaluation and forward-only methods keep the stock code, and one token is a special case of the compiler's."""
    return torch.is_grad_enabled() and hidden.shape[1] > 1


def _norm_forward(kernels: Kernels, norm: Any, hidden: torch.Tensor) -> Any:
    if not _applies(hidden):
        return normalise(norm, hidden)
    return kernels.normalise(norm, hidden.reshape(1, -1, hidden.shape[-1])).view(hidden.shape)


def _mlp_forward(kernels: Kernels, mlp: Any, hidden: torch.Tensor) -> Any:
    kernel = kernels.gated if _applies(hidden) else gated
    return mlp.down_proj(kernel(mlp.act_fn, mlp.gate_proj(hidden), mlp.up_proj(hidden)))


class _RotaryDispatch:
    """Stands in for an architecture's global rotary function, and is that function for all other models."""

    def __init__(self, stock: Callable[..., Any]) -> None:
        self._stock = stock

    def __call__(self, query: Any, key: Any, cos: Any, sin: Any, *args: Any, **kwargs: Any) -> Any:
        kernel = getattr(cos, "rotary_kernel", None)
        if kernel is None or args or kwargs:
            return self._stock(query, key, cos, sin, *args, **kwargs)
        return kernel(self._stock, query, key, cos, sin)


def _replace_rotary(embedding: nn.Module, kernels: Kernels) -> None:
    home: Any = sys.modules[type(embedding).__module__]
    if not isinstance(home.apply_rotary_pos_emb, _RotaryDispatch):
        home.apply_rotary_pos_emb = _RotaryDispatch(home.apply_rotary_pos_emb)

    def mark(module: nn.Module, inputs: Any, outputs: Any) -> None:
        if _applies(outputs[0]):
            outputs[0].rotary_kernel = kernels.rotate

    embedding.register_forward_hook(mark)
