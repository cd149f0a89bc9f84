"""The regions without a compiler: gradients written out, which take fewer sweeps and keep fewer tensors.

A region of another form than Llama's keeps its stock code.
"""

from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers.activations import SiLUActivation

from onward.models.fast import forms, kernels


class _RootMeanSquareNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        wide = hidden.float()
        length = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
        factor: torch.Tensor = length.square_().div_(len(weight)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(hidden, weight, factor)
        return (wide * factor).to(hidden.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None, None]:
        dtype = gradient.dtype
        # In 16 bits, the kernel below would sum the weight's gradient over the tokens in 16 bits too.
        gradient, hidden, weight, factor = (tensor.float() for tensor in (gradient, *ctx.saved_tensors))
        # torch has a fused CPU kernel for LayerNorm alone. Given a mean of 0, it is off by one number a token.
        wanted, mean = [True, ctx.needs_input_grad[1], False], torch.zeros_like(factor)
        for_hidden, for_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, hidden, weight.shape, mean, factor, weight, None, wanted
        )
        shift = (gradient @ weight)[..., None] * factor.div(len(weight))
        return for_hidden.add_(shift).to(dtype), for_weight, None


def has_plain_form(norm: Any, hidden: torch.Tensor) -> bool:
    """Llama's, in one dtype. A norm that only looks like it never reaches a kernel."""
    return forms.looks_plain(norm) and norm.weight.dtype == hidden.dtype


def _normalise(norm: Any, hidden: torch.Tensor) -> Any:
    if not has_plain_form(norm, hidden):
        return kernels.normalise(norm, hidden)
    return _root_mean_square_norm(norm, hidden)


def _root_mean_square_norm(norm: Any, hidden: torch.Tensor) -> Any:
    if hidden.is_cuda:  # the one device on which torch fuses both passes
        return functional.rms_norm(hidden, norm.weight.shape, norm.weight, norm.variance_epsilon)
    return _RootMeanSquareNorm.apply(hidden, norm.weight, norm.variance_epsilon)


class _GatedSiLU(torch.autograd.Function):
    """The activation is formed again rather than kept: it is an eighth of what a block holds."""

    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(gate, up)
        return functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        gate, up = ctx.saved_tensors
        for_gate = gradient * up
        torch.ops.aten.silu_backward.grad_input(for_gate, gate, grad_input=for_gate)
        return for_gate, functional.silu(gate).mul_(gradient)


def _gated(activation: Any, gate: torch.Tensor, up: torch.Tensor) -> Any:
    if isinstance(activation, nn.SiLU | SiLUActivation):
        return _GatedSiLU.apply(gate, up)
    return kernels.gated(activation, gate, up)


def gated_norm(norm: Any, hidden: torch.Tensor, gate: torch.Tensor) -> Any:
    """The norm after a delta rule, with SiLU. Its stock code keeps five tensors in fp32."""
    if not (torch.is_grad_enabled() and norm.weight.dtype == hidden.dtype == gate.dtype):
        return type(norm).forward(norm, hidden, gate)
    return _GatedSiLU.apply(gate, _root_mean_square_norm(norm, hidden))


def _turned(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, direction: int) -> torch.Tensor:
    turned, sin = heads * cos, sin.chunk(2, -1)[0]
    (first, second), (new_first, new_second) = heads.chunk(2, -1), turned.chunk(2, -1)
    new_first.addcmul_(second, sin, value=-direction)
    new_second.addcmul_(first, sin, value=direction)
    return turned


class _Rotation(torch.autograd.Function):
    """The gradient of a rotation is the rotation back."""

    @staticmethod
    def forward(ctx: Any, heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        ctx.angles = cos, sin
        return _turned(heads, cos, sin, direction=1)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        cos, sin = ctx.angles
        return _turned(gradient, cos, sin, direction=-1), None, None


def _rotate(stock: Any, query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Any:
    if forms.rotates_halves(stock) and cos.shape[-1] == query.shape[-1] and cos.dtype == query.dtype:
        return tuple(_Rotation.apply(heads, cos[:, None], sin[:, None]) for heads in (query, key))
    return kernels.rotate(stock, query, key, cos, sin)


def written_kernels() -> kernels.Kernels:
    return kernels.Kernels(_normalise, _gated, _rotate)
