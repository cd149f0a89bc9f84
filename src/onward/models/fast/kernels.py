"""The pointwise regions of a block, and how faster kernels take their places. The products stay outside."""

import functools
import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from onward.models.fast import forms
from onward.models.patches import Patches

_ROTARY = "apply_rotary_pos_emb"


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


def replace_regions(decoder: Any, kernels: Kernels, patches: Patches) -> None:
    """The modules stay in place, so that names, hooks and sharding stay as they are.

    A region that computes anything else than its kernel does keeps its own code.
    """
    for module in decoder.modules():
        if _is_written_out_norm(module) and forms.is_norm_of_rows(module):
            patches.add(module, "forward", functools.partial(_norm_forward, kernels, module))
        elif forms.is_gated(module, "act_fn", "gate_proj", "up_proj"):
            patches.add(module, "forward", functools.partial(_mlp_forward, kernels, module))
        elif forms.is_gated(module, "activation_fn", "gate_up_proj"):
            patches.add(module, "forward", functools.partial(_joined_mlp_forward, kernels, module))
        elif forward := _rotating_forward(type(module)):
            patches.add(module, "forward", functools.partial(_with_rotary_kernel(forward, kernels), module))


def _rotating_forward(kind: Any) -> Any:
    """An attention's `forward`, from under the decorator that only accepts an argument's old name. Otherwise None."""
    forward = inspect.unwrap(kind.forward)
    names = getattr(getattr(forward, "__code__", None), "co_names", ())
    return forward if _ROTARY in names and _ROTARY in forward.__globals__ else None


def _is_written_out_norm(module: Any) -> bool:
    """In single operations, where torch's own are fused."""
    is_fused = isinstance(module, torch.nn.LayerNorm | torch.nn.RMSNorm)
    return type(module).__name__.endswith(("RMSNorm", "LayerNorm")) and not is_fused


def _applies(hidden: torch.Tensor) -> bool:
    """Evaluation and forward-only methods keep the stock code, and one token is a special case of the compiler's."""
    return torch.is_grad_enabled() and hidden.dim() > 2 and hidden.shape[1] > 1


def _norm_forward(kernels: Kernels, norm: Any, hidden: torch.Tensor) -> Any:
    if not _applies(hidden):
        return normalise(norm, hidden)
    return kernels.normalise(norm, hidden.reshape(1, -1, hidden.shape[-1])).view(hidden.shape)


def _mlp_forward(kernels: Kernels, mlp: Any, hidden: torch.Tensor) -> Any:
    kernel = kernels.gated if _applies(hidden) else gated
    return mlp.down_proj(kernel(mlp.act_fn, mlp.gate_proj(hidden), mlp.up_proj(hidden)))


def _joined_mlp_forward(kernels: Kernels, mlp: Any, hidden: torch.Tensor) -> Any:
    """Phi-3 makes both halves with one product."""
    kernel = kernels.gated if _applies(hidden) else gated
    return mlp.down_proj(kernel(mlp.activation_fn, *mlp.gate_up_proj(hidden).chunk(2, dim=-1)))


def _with_rotary_kernel(forward: Any, kernels: Kernels) -> Any:
    """A copy of an attention's `forward` that finds another function under the name of its module's global one."""
    stock = forward.__globals__[_ROTARY]
    forms.rotates_halves(stock)  # now, since the first call may be on tensors without values

    def rotary(*args: Any, **kwargs: Any) -> Any:
        """The kernels take queries and keys of (1, heads, tokens, size), and angles of (1, tokens, size)."""
        is_usual = not kwargs and [getattr(argument, "ndim", None) for argument in args] == [4, 4, 3, 3]
        return kernels.rotate(stock, *args) if is_usual and _applies(args[2]) else stock(*args, **kwargs)

    return with_other_globals(forward, {_ROTARY: rotary})


def with_other_globals(forward: Any, replaced: dict[str, Any]) -> Any:
    names = forward.__globals__ | replaced
    copy = types.FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy
