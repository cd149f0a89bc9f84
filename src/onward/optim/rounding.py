"""Stochastic rounding to bf16 and to 8 bits. Each function takes a matrix with one block of a tensor in each row.

All of it is integer arithmetic on fp32's bit pattern: adding noise below the last bit that is kept, and then cutting
there, rounds up with a probability equal to the remainder. So the expected value is exact, and updates that are far
smaller than one step of the format still add up.
"""

from typing import NamedTuple

import torch

_DROPPED_BITS = 20  # of fp32's 23, so a moment keeps 3 bits of mantissa: 8 levels for each power of two
_DROPPED_BY_BF16 = 16
_LOW_32_BITS = 2**32 - 1
_SIGN_BIT = -(2**31)


class Quantized(NamedTuple):
    """A value's level is its code plus its block's base, and a level is the leading bits of an fp32 number."""

    codes: torch.Tensor
    bases: torch.Tensor


def hashed_noise(block_ids: torch.Tensor, column_ids: torch.Tensor) -> torch.Tensor:
    """Uniform integers that depend on the ids alone. Only the margins are hashed, so an element costs one xor."""
    return _hash(block_ids)[:, None] ^ _hash(column_ids)


def _hash(ids: torch.Tensor) -> torch.Tensor:
    """Two rounds of xorshift and multiply on 32 bits. No product overflows int64, which compilers leave undefined."""
    mixed = ids & _LOW_32_BITS
    mixed = ((mixed ^ (mixed >> 16)) * 0x21F0AAAD) & _LOW_32_BITS
    mixed = ((mixed ^ (mixed >> 15)) * 0x735A2D97) & _LOW_32_BITS
    return ((mixed ^ (mixed >> 15)) >> (32 - _DROPPED_BITS)).to(torch.int32)


def round_to_bf16(values: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    bits = values.view(torch.int32) + (noise >> (_DROPPED_BITS - _DROPPED_BY_BF16))
    return (bits & (-1 << _DROPPED_BY_BF16)).view(torch.float32).to(torch.bfloat16)


def quantize_unsigned(values: torch.Tensor, noise: torch.Tensor) -> Quantized:
    """Reaches 32 powers of two below a block's largest value. What is smaller rises to that, so no divisor shrinks."""
    codes, bases = _codes(values.view(torch.int32), noise, 255)
    return Quantized(codes.to(torch.uint8), bases)


def dequantize_unsigned(stored: Quantized) -> torch.Tensor:
    return ((stored.codes.int() + stored.bases.int()) << _DROPPED_BITS).view(torch.float32)


def quantize_signed(values: torch.Tensor, noise: torch.Tensor) -> Quantized:
    """Reaches 16 powers of two below a block's largest magnitude. What is smaller becomes zero."""
    bits = values.view(torch.int32)
    codes, bases = _codes(bits & ~_SIGN_BIT, noise, 127)
    return Quantized((codes ^ (bits >> 31)).to(torch.int8), bases)  # ones' complement for the negative


def dequantize_signed(stored: Quantized) -> torch.Tensor:
    codes = stored.codes.int()
    magnitudes = codes ^ (codes >> 31)
    levels = (magnitudes + stored.bases.int()) * magnitudes.clamp(max=1)
    return ((levels << _DROPPED_BITS) | (codes & _SIGN_BIT)).view(torch.float32)


def _codes(magnitude_bits: torch.Tensor, noise: torch.Tensor, highest: int) -> tuple[torch.Tensor, torch.Tensor]:
    levels = (magnitude_bits + noise) >> _DROPPED_BITS
    bases = (levels.amax(1, keepdim=True) - highest).clamp(min=0)
    return (levels - bases).clamp(min=0), bases.to(torch.int16)
