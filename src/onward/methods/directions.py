"""Random directions through the trained weights, made again at each use and never stored."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import nn

from onward.engine.seeds import derive_seed


@dataclass(frozen=True)
class Directions:
    seed: int
    count: int  # in a step
    weights: Mapping[str, nn.Parameter]
    fixed_rows: Mapping[str, int]  # by weight, a row that no direction moves

    def part(self, step: int, number: int, name: str) -> torch.Tensor:
        """One weight's share of a direction: a new tensor of standard normal numbers."""
        weight = self.weights[name]
        generator = torch.Generator("cpu" if weight.is_meta else weight.device)
        # A CPU generator keeps 32 bits. Each weight has a hash of its own, so a clash never repeats a whole direction.
        generator.manual_seed(derive_seed(self.seed, "direction", step, number, name))
        part = torch.randn(weight.shape, generator=generator, dtype=weight.dtype, device=weight.device)
        if name in self.fixed_rows:
            part[self.fixed_rows[name]] = 0
        return part


def padding_rows(model: nn.Module, weights: Mapping[str, nn.Parameter]) -> dict[str, int]:
    """The rows that backprop never trains. That of a tied embedding is none: the output layer trains it."""
    rows: dict[int, set[int | None]] = {}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            rows.setdefault(id(parameter), set()).add(module.padding_idx if isinstance(module, nn.Embedding) else None)
    return {
        name: row
        for name, weight in weights.items()
        for row in rows[id(weight)]
        if row is not None and len(rows[id(weight)]) == 1
    }
