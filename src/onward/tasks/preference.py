"""What the tasks that learn from judged replies have in common."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from onward.engine.examples import IGNORED, Example
from onward.engine.metrics import Mean, Metric
from onward.models.scores import Scores

# How far the replies are from the reference. It is 0 at the start, unless `ref_model` is another model.
LOG_RATIO = "abs_log_ratio_per_token"


def with_extras(example: Example, **extras: Any) -> Example:
    return replace(example, extras={**example.extras, **extras})


def made_up_pair(chosen: Example, rejected_length: int) -> Example:
    """Its sides share no token, as in the pair that needs the most memory."""
    ids = np.ones(rejected_length, dtype=np.int64)
    labels = np.concatenate([chosen.labels, [IGNORED], ids[1:]])
    return Example(np.concatenate([chosen.input_ids, ids]), labels, (len(chosen.input_ids), rejected_length))


def token_metrics(scores: Scores, chosen: torch.Tensor, rejected: torch.Tensor) -> dict[str, Metric]:
    """The masks have a flag for each target."""
    assert scores.statistics is not None
    entropy, logits = scores.statistics.unbind(1)

    def mean(values: torch.Tensor, among: torch.Tensor) -> Mean:
        return Mean((values * among).sum(), among.sum())

    metrics: dict[str, Metric] = {"entropy": mean(entropy, chosen | rejected)}
    metrics |= {"logits/chosen": mean(logits, chosen), "logits/rejected": mean(logits, rejected)}
    return metrics if scores.correct is None else metrics | {"mean_token_accuracy": mean(scores.correct, chosen)}


def length_metrics(lengths: torch.Tensor, margins: torch.Tensor) -> dict[str, Metric]:
    """Among pairs of unequal length, how often the data prefers the longer reply, and how often the model does."""
    longer = (lengths[:, 0] - lengths[:, 1]).sign()
    unequal = longer.abs().sum()
    return {
        "longer/chosen": Mean((longer > 0).sum(), unequal),
        "longer/preferred": Mean((longer * margins > 0).sum(), unequal),
    }
