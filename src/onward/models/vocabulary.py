"""The rows that a model gets for added tokens."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from onward.models.token_rows import token_layers

_AVERAGED_ROWS = 256


@dataclass(frozen=True)
class NewRows:
    """Each starts as the mean of the rows that spelled its token before, so it starts with some of their meaning."""

    stored_size: int  # the vocabulary of the model's files, whose spare rows may be among the new ones
    pieces: Mapping[int, Sequence[int]]  # by the new token

    def _sources(self, token: int) -> list[int]:
        known = [piece for piece in self.pieces[token] if piece < self.stored_size and piece not in self.pieces]
        if len(set(known)) > 1:  # a copy of a single row would split that token's probability
            return known
        return list(range(0, self.stored_size, max(1, self.stored_size // _AVERAGED_ROWS)))

    def _values(self, stored: torch.Tensor) -> dict[int, torch.Tensor]:
        if stored.dim() == 1:  # no adapter holds a bias, so it is as transformers makes it when it resizes the base
            return {token: stored.new_zeros(()) for token in self.pieces if token >= self.stored_size}
        return {token: stored[self._sources(token)].float().mean(0).to(stored.dtype) for token in self.pieces}

    @torch.no_grad()
    def write_into(self, model: Any) -> None:
        """The model has its new size already."""
        for parameter in dict.fromkeys(token_parameters(model).values()):
            for token, value in self._values(parameter).items():
                parameter[token] = value

    def read(self, read_stored: Callable[[slice], torch.Tensor], size: int, dtype: torch.dtype, rows: slice) -> Any:
        """These rows of a parameter, as `write_into` would leave them."""
        stored, wanted = read_stored(slice(None)).to(dtype), range(size)[rows]
        grown = stored.new_zeros((len(wanted), *stored.shape[1:]))
        kept = stored[wanted.start : wanted.stop]
        grown[: len(kept)] = kept
        for token, value in self._values(stored).items():
            if token in wanted:
                grown[token - wanted.start] = value
        return grown


def token_parameters(model: Any) -> dict[str, nn.Parameter]:
    """Those with a row for each token. A tied one stands under both of its names."""
    return {
        f"{layer}.{name}": parameter
        for layer, module in token_layers(model)
        for name, parameter in module.named_parameters(recurse=False)
    }
