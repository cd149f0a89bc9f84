"""Stands for a GPU's compiled norms and gates, which keep only their inputs for the backward pass."""

import dataclasses
from typing import Any

import torch

from onward.models.fast.kernels import replace_regions
from onward.models.fast.scorer import FastLanguageModel
from onward.models.fast.written_kernels import written_kernels
from onward.models.loading import text_decoder


class _Fused(torch.autograd.Function):
    """Without values. The result is like the first input."""

    @staticmethod
    def forward(ctx: Any, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*inputs)
        return torch.empty_like(inputs[0])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=True)
        return tuple(torch.empty_like(tensor) if is_needed else None for tensor, is_needed in pairs)


_fused: Any = _Fused.apply


def size_as_compiled(scorer: FastLanguageModel) -> None:
    kernels = dataclasses.replace(
        written_kernels(),
        normalise=lambda norm, hidden: _fused(hidden, *norm.parameters()),
        gated=lambda activation, gate, up: _fused(gate, up),
    )
    replace_regions(text_decoder(scorer.model), kernels, scorer.patches)
