"""One update of some blocks of weights, as pure functions that a compiler can fuse.

They compute in fp32 whatever is stored. Each product and sum is an operation of its own: torch's combined ones, such
as `lerp`, may round the end of a tensor unlike its middle, and then the result would depend on the sharding.
"""

from collections.abc import Mapping
from typing import Any

import torch

from onward.optim import rounding
from onward.optim.rounding import Quantized

Tensor = torch.Tensor


def adamw_constants(group: Mapping[str, Any], step: int, gradient_factor: float) -> list[float]:
    beta1, beta2 = group["betas"]
    return [
        gradient_factor,
        1 - group["lr"] * group["weight_decay"],
        group["lr"] / (1 - beta1**step),
        beta1,
        1 - beta1,
        beta2,
        1 - beta2,
        (1 - beta2**step) ** -0.5,
        group["eps"],
    ]


def _adamw(constants: Tensor, weights: Tensor, gradients: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, ...]:
    factor, decay, step_size, beta1, rest1, beta2, rest2, correction, epsilon = constants.unbind()
    gradients = gradients.float() * factor
    first = first * beta1 + gradients * rest1
    second = second * beta2 + gradients * gradients * rest2
    return weights.float() * decay - first * step_size / (second.sqrt() * correction + epsilon), first, second


def _like(weights: Tensor, updated: Tensor, noise: Tensor) -> Tensor:
    return rounding.round_to_bf16(updated, noise) if weights.dtype == torch.bfloat16 else updated


def adamw(
    constants: Tensor, columns: Tensor, blocks: Tensor, weights: Tensor, gradients: Tensor, *moments: Tensor
) -> tuple[Tensor, ...]:
    updated, first, second = _adamw(constants, weights, gradients, *moments)
    return _like(weights, updated, rounding.hashed_noise(blocks, columns)), first, second


def adamw_8bit(
    constants: Tensor, columns: Tensor, blocks: Tensor, weights: Tensor, gradients: Tensor, *moments: Tensor
) -> tuple[Tensor, ...]:
    """The weights move by the moments as they are before rounding."""
    first = rounding.dequantize_signed(Quantized(*moments[:2]))
    second = rounding.dequantize_unsigned(Quantized(*moments[2:]))
    updated, first, second = _adamw(constants, weights, gradients, first, second)
    noise = rounding.hashed_noise(blocks, columns)
    return (
        _like(weights, updated, noise),
        *rounding.quantize_signed(first, noise),
        *rounding.quantize_unsigned(second, noise),
    )


def sgd_constants(group: Mapping[str, Any], step: int, gradient_factor: float) -> list[float]:
    return [1 - group["lr"] * group["weight_decay"], group["lr"] * gradient_factor]


def sgd(constants: Tensor, columns: Tensor, blocks: Tensor, weights: Tensor, gradients: Tensor) -> tuple[Tensor, ...]:
    decay, step_size = constants.unbind()
    updated = weights.float() * decay - gradients.float() * step_size
    return (_like(weights, updated, rounding.hashed_noise(blocks, columns)),)
