"""A long prefix that several micro-batches have in common, and that only the last of them computes with a gradient.

The others attend to its keys and values, which one forward pass has recorded, and sum their gradients. The last one
has the prefix among its own tokens, and adds those sums on its way back. A recurrent layer's state after the
prefix is carried likewise.
"""

from dataclasses import dataclass, field
from typing import Any

import torch

# This rank's sums in fp32, by the name of what they belong to. A save within a step holds them.
PrefixGradients = dict[str, torch.Tensor]

STATE = "state"  # begins the name of a recurrent layer's state, which is a single row for the whole prefix


@dataclass
class CarriedPrefix:
    """Its methods take a tensor with a row for each token: a layer's keys or values, or the last hidden states."""

    tokens: int
    gradients: PrefixGradients
    recorded: dict[str, torch.Tensor] = field(default_factory=dict)

    @property
    def is_recorded(self) -> bool:
        return bool(self.recorded)

    def record(self, name: str, rows: torch.Tensor) -> torch.Tensor:
        self.recorded[name] = rows.clone(memory_format=torch.contiguous_format)
        return rows

    def prepend(self, name: str, rows: torch.Tensor) -> torch.Tensor:
        return _Prepend.apply(rows, self.recorded[name], self.gradients, name)  # type: ignore[no-any-return, no-untyped-call]

    def settle(self, name: str, rows: torch.Tensor) -> torch.Tensor:
        """For rows that begin with the prefix's own."""
        return _Settle.apply(rows, self.gradients, name)  # type: ignore[no-any-return, no-untyped-call]


class _Prepend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, prefix: torch.Tensor, gradients: PrefixGradients, name: str) -> Any:
        ctx.tokens, ctx.gradients, ctx.key = len(prefix), gradients, name
        return torch.cat([prefix, rows])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        sums, term = ctx.gradients, gradient[: ctx.tokens]
        if ctx.key in sums:
            sums[ctx.key] = sums[ctx.key].to(term.device).add_(term)  # a restored sum is on the host
        else:
            sums[ctx.key] = term.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        return gradient[ctx.tokens :], None, None, None


class _Settle(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, gradients: PrefixGradients, name: str) -> torch.Tensor:
        ctx.gradients, ctx.key = gradients, name
        return rows.view_as(rows)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        # Taken out, so that a loss that calls the model twice adds it once.
        total = ctx.gradients.pop(ctx.key, None)
        if total is not None:
            gradient = gradient.clone()
            gradient[: len(total)] += total.to(gradient.device)
        return gradient, None, None
