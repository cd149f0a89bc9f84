"""The fast path proves itself against stock transformers, on a shrunken random model of the same config."""

import copy
import dataclasses
from typing import Any

import numpy as np
import torch

from onward.core import randomness
from onward.core.examples import IGNORED, Example
from onward.models.fast.objective import FastLanguageModel
from onward.models.loading import Blueprint
from onward.models.stock import StockLanguageModel
from onward.models.weights import TrainedWeights

TOLERANCE = 1e-4

_VOCABULARY = 96
_DOCUMENT_LENGTHS = (13, 5, 14)


def shrunken(config: Any) -> Any:
    """Windows and caps shrink too, so that short documents and small scores still meet them."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    shares_keys = (getattr(text, "num_key_value_heads", None) or text.num_attention_heads) < text.num_attention_heads
    kinds = list(dict.fromkeys(getattr(text, "layer_types", None) or []))
    layers = min(2, text.num_hidden_layers)
    smaller = {
        "vocab_size": _VOCABULARY,
        "hidden_size": 4 * head_size,
        "intermediate_size": 32,
        "n_inner": 32,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2 if shares_keys else 4,
        "layer_types": (kinds * 2)[:layers],
        "sliding_window": 4,
        "attn_logit_softcapping": 0.5,
        "final_logit_softcapping": 0.5,
        "pad_token_id": 1,
        "bos_token_id": 2,
        "eos_token_id": 3,
    }
    for key, value in smaller.items():
        if getattr(text, key, None):
            setattr(text, key, value)
    text.initializer_range = text.hidden_size**-0.5
    if vision := getattr(config, "vision_config", None):
        vision.num_hidden_layers, vision.intermediate_size, vision.hidden_size = 1, 8, vision.num_attention_heads
    return config


def relative_error(blueprint: Blueprint) -> float:
    """The larger of the loss's and the gradient's, in fp32 and without dropout."""
    small = dataclasses.replace(blueprint, config=shrunken(blueprint.config))
    with randomness.preserved(host_only=True), torch.enable_grad():
        randomness.seed_host(0)
        model = small.random(attn_implementation="eager")
        examples = [_example(length) for length in _DOCUMENT_LENGTHS]
        fast_loss, fast = _loss_and_gradient(FastLanguageModel(copy.deepcopy(model), loss_chunk_tokens=8), examples)
        stock_loss, stock = _loss_and_gradient(StockLanguageModel(model), examples)
    return max(float((fast - stock).norm() / stock.norm()), abs(fast_loss / stock_loss - 1))


def _example(length: int) -> Example:
    ids = np.random.randint(0, _VOCABULARY, length, dtype=np.int64)
    return Example(ids, np.where(np.arange(length) < 2, IGNORED, ids), (length,))


def _loss_and_gradient(objective: Any, examples: list[Example]) -> tuple[float, torch.Tensor]:
    weights = TrainedWeights(objective.model, torch.float32, copy_frozen=False)
    weights.open_gradients()
    loss = objective.eval()(objective.collate(examples), 1.0)
    loss.scaled.backward()
    return float(loss.summed), torch.cat([p.grad.flatten() for p in weights.masters.values() if p.grad is not None])
