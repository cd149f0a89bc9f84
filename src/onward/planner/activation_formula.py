"""A cautious estimate of activations from a model's widths alone, for architectures that cannot run on fake tensors."""

from typing import Any

import torch
from torch import nn

from onward import compat
from onward.models.loading import transformer_blocks
from onward.planner.activations import ActivationMemory
from onward.planner.batch_shapes import MicroBatchShape
from onward.recipe.runtime_config import RuntimeConfig

_FP32 = 4
_LOGIT_COPIES = 4  # the logits, their log-softmax, and the gradients of both
_SCORE_COPIES = 3  # the probabilities, a dropout mask, and what it leaves
_STATE_COPIES = 6  # of a recurrence's state, at every token


def estimate_activations(
    skeleton: Any, choices: RuntimeConfig, shape: MicroBatchShape, *, adapted: bool
) -> ActivationMemory:
    """Takes every matrix to keep its input and its output, and as much again in 16 bits for what lies between."""
    config, size = skeleton.config.get_text_config(), choices.dtype.itemsize
    per_feature = size + 2 + (_FP32 if adapted else 0)
    kept = tuple(
        shape.tokens * (_features(block, config) * per_feature + _recurrence(config)) + _scores(skeleton, shape)
        for block in transformer_blocks(skeleton)
    )
    table = skeleton.get_input_embeddings().weight
    hidden = shape.tokens * table.shape[1]
    dense_gradient = 0 if adapted else table.numel() * size
    largest = 0 if adapted else max(weight.numel() for weight in skeleton.parameters() if weight is not table)
    rows = min(shape.targets, choices.loss_chunk_tokens) if choices.fast_path else shape.targets
    logits = rows * len(table) if skeleton.get_output_embeddings() is not None else 0
    return ActivationMemory(
        kept=kept,
        block_input=hidden * size,
        outside=4 * hidden * _FP32 + dense_gradient,
        block_rise=max(kept, default=0) // 2 + largest * (size + _FP32),
        loss_rise=logits * _FP32 * _LOGIT_COPIES,
        tail=3 * dense_gradient,
    )


def _features(block: nn.Module, config: Any) -> int:
    """The widths into and out of a block's matrices. A token meets only some of a stack of experts."""
    chosen = getattr(config, "num_experts_per_tok", None)

    def width(weight: torch.Tensor) -> int:
        if weight.dim() == 3 and 1 not in weight.shape:
            return (chosen or len(weight)) * sum(weight.shape[1:])
        return sum(weight.shape) if weight.dim() > 1 else 0

    return sum(map(width, block.parameters()))


def _recurrence(config: Any) -> int:
    state = getattr(config, "state_size", None) or getattr(config, "mamba_d_state", 0)
    width = config.hidden_size * (getattr(config, "expand", None) or getattr(config, "mamba_expand", 2))
    return int(state * width * _FP32 * _STATE_COPIES)


def _scores(skeleton: Any, shape: MicroBatchShape) -> int:
    """Without a fused kernel, attention keeps a square for each head."""
    config = skeleton.config.get_text_config()
    drops = any(getattr(config, key, 0) for key in ("attention_dropout", "attn_pdrop", "attention_probs_dropout_prob"))
    heads = getattr(config, "num_attention_heads", 0) if drops or compat.attention_name(config) == "eager" else 0
    return heads * sum(length**2 for length in shape.lengths) * _FP32 * _SCORE_COPIES
