"""Which documents share a call of a stock model.

Rows are padded on the right, where no causal model lets a real token look, convolutions and recurrences included.
"""

import math
from collections.abc import Sequence
from typing import Any

from onward.models.fast.architectures import is_bidirectional, is_remote, rotary_switch

# As a share of a call's real tokens. A GPU pays for each call in launches, and a CPU for each token in arithmetic.
_CPU_PADDING, _GPU_PADDING = 0.1, 1 / 3
# Of transformers' causal language models, these give a row other scores when it is padded.
_FEEL_PADDING = ("bert-generation", "cpmant", "prophetnet", "xlnet")


def most_padding(device: str) -> float:
    return _CPU_PADDING if device == "cpu" else _GPU_PADDING


def has_router_loss(config: Any) -> bool:
    return any(getattr(config.get_text_config(), key, 0) for key in ("output_router_logits", "z_loss_coefficient"))


def padding_obstacle(config: Any) -> str | None:
    """Why this model's result would depend on the padding or on the other rows, if it would."""
    if has_router_loss(config):
        return "the router's loss is each document's own"
    if is_remote(config):
        return "the model's own code may mix a batch's rows"
    if config.model_type in _FEEL_PADDING:
        return "padding changes this architecture's result"
    if is_bidirectional(config):
        return "the model's attention is not causal"
    return None


def longest_shared(config: Any) -> float:
    """A longer document gets a call of its own."""
    return 0 if padding_obstacle(config) else rotary_switch(config) or math.inf


def like_lengths(lengths: Sequence[int], padding: float, longest: float = math.inf) -> list[list[int]]:
    """Groups of places, each with its longest first. No group's padding exceeds that share of its real tokens.

    The shortest group comes first, since a dynamic rotary embedding keeps the frequencies of the longest call so far.
    """
    groups: list[list[int]] = []
    width = real = 0
    for place in sorted(range(len(lengths)), key=lambda place: -lengths[place]):
        real += lengths[place]
        if groups and width <= longest and width * (len(groups[-1]) + 1) <= real * (1 + padding):
            groups[-1].append(place)
        else:
            groups.append([place])
            width = real = lengths[place]
    return groups[::-1]
