"""torch.compile on pointwise regions: norms, the gated activation, the rotary embedding and, on a GPU, the loss.

The products and attention stay outside, so each region is one small graph that serves every block.
"""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from onward.models.fast.loss import ChunkedLoss, softmax_of_block

# Prime, so that it equals no other size of a graph.
_SYNTHETIC_TOKENS = 1021
# Choices made by timing could differ after a restart, and a pool of compiling processes would outlast its use.
_OPTIONS = {"max_autotune": False, "deterministic": True, "compile_threads": 1}


class Region:
    """A function whose tensors vary only in their number of tokens.

    The first shape that the compiler sees decides its kernel, so it compiles on made-up tensors of one fixed size,
    and never again for that form of input: what its guards turn away runs uncompiled, at every start alike.
    """

    def __init__(self, function: Callable[..., Any], token_dims: tuple[int | None, ...]) -> None:
        self._function, self._token_dims = function, token_dims
        self._kernels: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def __call__(self, *arguments: Any) -> Any:
        form = tuple(_form(argument, dim) for argument, dim in zip(arguments, self._token_dims, strict=True))
        if form not in self._kernels:
            self._kernels[form] = self._compile(arguments)
        with torch.compiler.set_stance("eager_on_recompile"):
            return self._kernels[form](*arguments)

    def _compile(self, arguments: tuple[Any, ...]) -> Callable[..., Any]:
        # Dynamo keeps its graphs on the code object, and stops at eight; each form gets a code object of its own.
        function = self._function
        copy = types.FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)
        kernel = torch.compile(copy, fullgraph=True, options=dict(_OPTIONS))
        # The hooks keep a recomputed block from counting what this extra run saves.
        with torch.autograd.graph.saved_tensors_hooks(_same, _same):
            synthetic = [_synthetic(argument, dim) for argument, dim in zip(arguments, self._token_dims, strict=True)]
            with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
                kernel(*synthetic)
        return kernel


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _form(argument: Any, token_dim: int | None) -> Any:
    if isinstance(argument, nn.Module):
        return type(argument), *(_form(parameter, None) for parameter in argument.parameters())
    if not isinstance(argument, torch.Tensor):
        return argument
    sizes = tuple(size for dim, size in enumerate(argument.shape) if dim != token_dim)
    return argument.dtype, argument.requires_grad, sizes, argument.is_contiguous()


def _synthetic(argument: Any, token_dim: int | None) -> Any:
    if token_dim is None:
        return argument
    shape = [_SYNTHETIC_TOKENS if dim == token_dim else size for dim, size in enumerate(argument.shape)]
    outer_first = sorted(range(argument.dim()), key=lambda dim: -argument.stride(dim))
    tensor = torch.empty_permuted(shape, outer_first, dtype=argument.dtype, device=argument.device).fill_(1)
    torch._dynamo.mark_dynamic(tensor.requires_grad_(argument.requires_grad), token_dim)
    return tensor


def _normalise(norm: Any, hidden: torch.Tensor) -> Any:
    return type(norm).forward(norm, hidden)


def _gate(activation: Any, gate: torch.Tensor, up: torch.Tensor) -> Any:
    return activation(gate) * up


def _pays(hidden: torch.Tensor) -> bool:
    """Evaluation is not worth graphs of its own, and a single token would be a special case of the compiler's."""
    return torch.is_grad_enabled() and hidden.shape[1] > 1


def _norm_forward(region: Region, norm: Any, hidden: torch.Tensor) -> Any:
    if not _pays(hidden):
        return _normalise(norm, hidden)
    return region(norm, hidden.reshape(1, -1, hidden.shape[-1])).view(hidden.shape)


def _mlp_forward(region: Region, mlp: Any, hidden: torch.Tensor) -> Any:
    gated = region if _pays(hidden) else _gate
    return mlp.down_proj(gated(mlp.act_fn, mlp.gate_proj(hidden), mlp.up_proj(hidden)))


def _softmax(region: Region, logits: torch.Tensor, targets: torch.Tensor, head: Any) -> Any:
    """On a CPU, torch's own softmax kernel is the faster."""
    return (region if logits.is_cuda and len(logits) > 1 else softmax_of_block)(logits, targets, head)


class _RotaryDispatch:
    """Stands in for an architecture's global rotary function, and is that function for all other models."""

    def __init__(self, stock: Callable[..., Any]) -> None:
        self.stock = stock

    def __call__(self, query: Any, key: Any, cos: Any, sin: Any, *args: Any, **kwargs: Any) -> Any:
        region = getattr(cos, "compiled_rotary", None)
        if region is None or args or kwargs:
            return self.stock(query, key, cos, sin, *args, **kwargs)
        return region(query, key, cos, sin)


def _compile_rotary(embedding: nn.Module) -> None:
    home: Any = sys.modules[type(embedding).__module__]
    if not isinstance(home.apply_rotary_pos_emb, _RotaryDispatch):
        home.apply_rotary_pos_emb = _RotaryDispatch(home.apply_rotary_pos_emb)
    stock = home.apply_rotary_pos_emb.stock
    region = Region(lambda query, key, cos, sin: stock(query, key, cos, sin), (2, 2, 1, 1))

    def mark(module: nn.Module, inputs: Any, outputs: Any) -> None:
        if _pays(outputs[0]):
            outputs[0].compiled_rotary = region

    embedding.register_forward_hook(mark)


def compile_regions(decoder: Any, loss: ChunkedLoss) -> None:
    """In place, so that names, hooks and sharding stay as they are. Each region compiles at its first use."""
    norms, gates = Region(_normalise, (None, 1)), Region(_gate, (None, 1, 1))
    for module in decoder.modules():
        if type(module).__name__.endswith("RMSNorm"):
            module.forward = functools.partial(_norm_forward, norms, module)
        elif all(hasattr(module, name) for name in ("gate_proj", "up_proj", "down_proj", "act_fn")):
            module.forward = functools.partial(_mlp_forward, gates, module)
    if hasattr(decoder, "rotary_emb"):
        _compile_rotary(decoder.rotary_emb)
    loss.softmax = functools.partial(_softmax, Region(softmax_of_block, (0, 0, None)))
