"""The next token of each row. A draw is a pure function of the row's seed, its position and its logits."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from onward.engine.seeds import derive_seed
from onward.generation.interface import Sampling
from onward.models.collate import send

ROWS_AT_ONCE = 64  # so that only the logits themselves are held for the whole batch
_CPU_SCORES = 2**18  # at once: so many stay in a CPU's cache, and need no fresh pages
_NEVER = -1e30  # in place of a log-probability of minus infinity, which times 0 would be NaN
_LIKELY_NUCLEUS = 256  # tokens; a whole vocabulary is sorted only where top_p reaches past these


class Draws(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    entropies: list[float]


def draw(logits: torch.Tensor, places: Sequence[tuple[int, int]], sampling: Sampling) -> Draws:
    """`places` has each row's seed and its position in the reply."""
    tokens, logprobs, entropies = [], [], []
    at_once = min(ROWS_AT_ONCE, max(1, _CPU_SCORES // logits.shape[1])) if logits.is_cpu else ROWS_AT_ONCE
    for start in range(0, len(places), at_once):
        rows = slice(start, start + at_once)
        scores = logits[rows].float()
        if sampling.temperature:
            scores = (scores / sampling.temperature).log_softmax(-1)
            probabilities = scores.exp()
            entropies.append(-torch.linalg.vecdot(probabilities, scores.clamp(min=_NEVER)))
            chosen = _sampled(probabilities, send(_uniforms(places[rows]), logits.device), sampling)
        else:
            chosen, scores = scores.argmax(-1, keepdim=True), scores.log_softmax(-1)
        tokens.append(chosen)
        logprobs.append(scores.gather(1, chosen))
    spread = torch.cat(entropies).tolist() if entropies else [0.0] * len(places)
    return Draws(torch.cat(tokens)[:, 0].tolist(), torch.cat(logprobs)[:, 0].tolist(), spread)


def _uniforms(places: Sequence[tuple[int, int]]) -> torch.Tensor:
    """Above 0 and up to 1, in the 24 bits that fp32 holds."""
    steps = [(derive_seed(seed, position) >> 39) + 1 for seed, position in places]
    return torch.tensor(np.array(steps, dtype=np.float32) / 2**24)[:, None]


def _sampled(probabilities: torch.Tensor, uniforms: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    if not sampling.top_k and sampling.top_p >= 1:
        return _inverse_cdf(probabilities, uniforms)
    words = probabilities.shape[1]
    likeliest, tokens = probabilities.topk(min(words, sampling.top_k or _LIKELY_NUCLEUS))
    if sampling.top_k:
        likeliest = likeliest / likeliest.sum(-1, keepdim=True)
    elif (likeliest.sum(-1) < sampling.top_p).any():
        likeliest, tokens = probabilities.sort(descending=True, stable=True)
    if sampling.top_p < 1:
        likeliest = likeliest * (likeliest.cumsum(-1) - likeliest < sampling.top_p)
    return tokens.gather(1, _inverse_cdf(likeliest, uniforms))


def _inverse_cdf(weights: torch.Tensor, uniforms: torch.Tensor) -> torch.Tensor:
    """The first column at which the running sum reaches the draw, which is never one of weight 0."""
    sums = weights.cumsum(-1)
    return torch.searchsorted(sums, uniforms * sums[:, -1:]).clamp_(max=weights.shape[1] - 1)
