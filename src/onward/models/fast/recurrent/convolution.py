"""A short causal convolution of each channel. Its state is the last inputs, one fewer than it has taps."""

from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.activations import ACT2FN

from onward.engine.examples import starts_of
from onward.models.fast.recurrent.levels import Level
from onward.models.row_sums import copies_of_rows


class _Windows(NamedTuple):
    """Runs of inputs, some of which may lie before their segment."""

    tokens: torch.Tensor  # that they take from the level
    rows: torch.Tensor  # among the rows of all initial states, followed by those tokens

    def of(self, inputs: torch.Tensor, initial: torch.Tensor) -> torch.Tensor:
        return copies_of_rows(torch.cat([initial.flatten(0, 1), inputs.index_select(0, self.tokens)]), self.rows)


def _windows(level: Level, reach: int, segments: np.ndarray, places: np.ndarray) -> _Windows:
    """`places` has a row for each of `segments`, and is negative before the segment's start."""
    in_level = np.array(starts_of(level.lengths))[segments, None] + places
    tokens = np.unique(in_level[places >= 0])
    own, before = len(level.lengths) * reach + np.searchsorted(tokens, in_level), (segments[:, None] + 1) * reach
    return _Windows(level.indices(tokens), level.indices(np.where(places >= 0, own, before + places)))


def _edges(level: Level, reach: int) -> tuple[torch.Tensor, _Windows]:
    """The tokens that look back past their segment's start, and what each of them sees."""
    segments, places = np.nonzero(np.arange(reach) < np.array(level.lengths)[:, None])
    tokens = np.array(starts_of(level.lengths))[segments] + places
    return level.indices(tokens), _windows(level, reach, segments, places[:, None] + np.arange(-reach, 1))


def _ends(level: Level, reach: int) -> _Windows:
    lengths = np.array(level.lengths)
    return _windows(level, reach, np.arange(len(lengths)), lengths[:, None] + np.arange(-reach, 0))


def final_states(level: Level, initial: torch.Tensor | None, inputs: torch.Tensor, reach: int) -> torch.Tensor:
    shape = len(level.lengths), reach, inputs.shape[1]
    return level.derived(_ends, reach).of(inputs, inputs.new_zeros(shape) if initial is None else initial).view(shape)


def convolve(
    level: Level,
    initial: torch.Tensor | None,
    inputs: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
) -> torch.Tensor:
    """On (tokens, channels), with a weight of (channels, taps). The level is one run, whose edges are then mended."""
    taps, channels = weight.T.contiguous(), len(weight)
    outputs: torch.Tensor = _Run.apply(inputs, taps) if torch.is_grad_enabled() else _run(inputs, taps)
    if reach := len(taps) - 1:
        edges, windows = level.derived(_edges, reach)
        seen = windows.of(inputs, inputs.new_zeros(len(level.lengths), reach, channels) if initial is None else initial)
        outputs.index_copy_(0, edges, (seen.view(-1, *taps.shape) * taps).sum(1))
    outputs = outputs if bias is None else outputs + bias
    return ACT2FN[activation](outputs) if activation else outputs


def _run(inputs: torch.Tensor, taps: torch.Tensor) -> torch.Tensor:
    outputs = inputs * taps[-1]
    for shift in range(1, len(taps)):
        outputs[shift:].addcmul_(inputs[:-shift], taps[-1 - shift])
    return outputs


class _Run(torch.autograd.Function):
    """On a CPU, a third of the time of torch's convolution, which wants the channels first."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, taps: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, taps)
        return _run(inputs, taps)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        inputs, taps = ctx.saved_tensors
        for_inputs = gradient * taps[-1]
        for shift in range(1, len(taps)):
            for_inputs[:-shift].addcmul_(gradient[shift:], taps[-1 - shift])
        if inputs is None:
            return for_inputs, None
        later = (gradient[shift:] for shift in reversed(range(len(taps))))
        return for_inputs, torch.stack([(rows * inputs[: len(rows)]).sum(0) for rows in later])
