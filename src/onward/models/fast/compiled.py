"""torch.compile on the pointwise regions and, on a GPU, the loss. Each is one small graph that serves every block."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from onward import compat
from onward.models.fast import kernels
from onward.models.fast.head import softmax_of_block
from onward.stages import stage

# Prime, so that it equals no other size of a graph.
_SYNTHETIC_TOKENS = 1021
# Choices made by timing could differ after a restart, and a pool of compiling processes would outlast its use.
_OPTIONS = {"max_autotune": False, "deterministic": True, "compile_threads": 1}


class Region:
    """A function whose tensors vary only in their number of tokens.

    The first shape that the compiler sees decides its kernel, so it compiles on made-up tensors of one fixed size,
    and never again for that form of input: what its guards turn away runs uncompiled, at every launch alike.
    """

    def __init__(self, function: Callable[..., Any], token_dims: tuple[int | None, ...]) -> None:
        self._function, self._token_dims = function, token_dims
        self._kernels: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def __call__(self, *arguments: Any) -> Any:
        form = tuple(_form(argument, dim) for argument, dim in zip(arguments, self._token_dims, strict=True))
        if form not in self._kernels:
            with stage(f"Compiling a kernel ({self._function.__name__})"):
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
            with compat.functorch_config.patch(force_non_lazy_backward_lowering=True):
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
    compat.mark_dynamic(tensor.requires_grad_(argument.requires_grad), token_dim)
    return tensor


def compiled_kernels(written: kernels.Kernels) -> kernels.Kernels:
    """Each compiles at its first use. On a CPU, the written rotation takes half the compiled one's time."""
    rotation = Region(kernels.rotate, (None, 2, 2, 1, 1))

    def rotate(stock: Any, query: torch.Tensor, *others: torch.Tensor) -> Any:
        return (written.rotate if query.is_cpu else rotation)(stock, query, *others)

    return kernels.Kernels(Region(kernels.normalise, (None, 1)), Region(kernels.gated, (None, 1, 1)), rotate)


def compiled_softmax() -> Callable[..., Any]:
    return functools.partial(_softmax, Region(softmax_of_block, (0, 0, None)))


def _softmax(region: Region, logits: torch.Tensor, targets: torch.Tensor, head: Any) -> Any:
    """On a CPU, torch's own softmax kernel is the faster."""
    return (region if logits.is_cuda and len(logits) > 1 else softmax_of_block)(logits, targets, head)
