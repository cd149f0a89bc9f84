"""The fast path is checked against stock transformers, on a shrunken random model of the same config."""

import copy
import dataclasses
from typing import Any

import numpy as np
import torch

from onward.engine import rng
from onward.engine.examples import IGNORED, Example
from onward.models.fast.attention import BLOCK_LENGTH, SHORT_LENGTH, WHOLE_LENGTH
from onward.models.fast.scorer import FastLanguageModel
from onward.models.loading import ModelSpec
from onward.models.mixed_precision import TrainedWeights
from onward.models.scores import Scorer
from onward.models.stock import StockLanguageModel

TOLERANCE = 1e-4

_VOCABULARY = 96
_SHORT_DOCUMENTS, _SHORT_WINDOW = (13, 5, 14), 4
_LONG_WINDOW = 100
# Two replies to one prompt, the first of which has two continuations. No path is longer than the short documents.
_FOREST_LENGTHS, _FOREST_PARENTS = (5, 4, 6, 3, 2), (None, 0, 0, 1, 1)


def shrunken(config: Any, window: int = _SHORT_WINDOW) -> Any:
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
        "sliding_window": window,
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


def micro_batches(longest_document: int) -> list[tuple[int, ...]]:
    """Lengths for each way that attention takes in fp32 on a CPU, as far as the job's own documents reach it."""
    batches: list[tuple[int, ...]] = [_SHORT_DOCUMENTS]
    if longest_document > SHORT_LENGTH:
        batches.append((min(longest_document, BLOCK_LENGTH + 9), SHORT_LENGTH + 1))
    if longest_document > WHOLE_LENGTH:
        batches.append((WHOLE_LENGTH + 1, SHORT_LENGTH + 1))
    return batches


def relative_error(model_spec: ModelSpec, longest_document: int = 0) -> float:
    """The largest of the losses' and the gradients': uncompiled, in fp32 on the CPU, and without dropout."""
    short, *longer = micro_batches(longest_document)
    window = getattr(model_spec.config.get_text_config(), "sliding_window", None) or 0
    if window < longest_document:  # it cuts the job's documents, so it must cut the check's
        window = _LONG_WINDOW
    errors = [_error(model_spec, short, _SHORT_WINDOW, with_forest=True)]
    errors += [_error(model_spec, lengths, window) for lengths in longer]
    return float(np.max(errors))  # which, unlike max, never ignores a NaN


def _error(model_spec: ModelSpec, lengths: tuple[int, ...], window: int, *, with_forest: bool = False) -> float:
    small = dataclasses.replace(model_spec, config=shrunken(model_spec.config, window))
    with rng.preserved(host_only=True), torch.enable_grad():
        rng.seed_host(0)
        model = small.random(attn_implementation="eager")
        examples = [_example(length) for length in lengths]
        if with_forest:
            forest = _example(sum(_FOREST_LENGTHS))
            examples.append(dataclasses.replace(forest, segment_lengths=_FOREST_LENGTHS, parents=_FOREST_PARENTS))
        fast = FastLanguageModel(copy.deepcopy(model), loss_chunk_tokens=sum(lengths) // 4)
        fast_loss, fast_gradient = _loss_and_gradient(fast, examples)
        stock_loss, stock_gradient = _loss_and_gradient(StockLanguageModel(model), examples)
    gradient_error = float((fast_gradient - stock_gradient).norm() / stock_gradient.norm())
    return float(np.max([gradient_error, abs(fast_loss / stock_loss - 1)]))


def _example(length: int) -> Example:
    ids = np.random.randint(0, _VOCABULARY, length, dtype=np.int64)
    return Example(ids, np.where(np.arange(length) < 2, IGNORED, ids), (length,))


def _loss_and_gradient(scorer: Scorer, examples: list[Example]) -> tuple[float, torch.Tensor]:
    weights = TrainedWeights(scorer.model.eval(), torch.float32, copy_frozen=False)
    weights.open_gradients()
    scaled, summed = scorer.scaled_cross_entropy(scorer.collate(examples), None, 1.0)
    scaled.backward()
    return float(summed), torch.cat([p.grad.flatten() for p in weights.masters.values() if p.grad is not None])
