"""`task: reward`. A model with one output learns to score the chosen reply above the rejected one.

A pair's loss is  -log sigmoid(s_chosen - s_rejected - margin) + center_rewards_coefficient (s_chosen + s_rejected)^2.
"""

from collections.abc import Sequence

import torch
from torch.nn.functional import logsigmoid

from onward.data.formats.catalogue import WITH_PROMPTS
from onward.engine.examples import Example
from onward.engine.metrics import Extreme, Mean, Metric
from onward.models.collate import Batch, send
from onward.models.kinds import CLASSIFIER
from onward.tasks.base import Model, Sums, Task
from onward.tasks.preference import length_metrics, made_up_pair, with_extras


class Reward(Task):
    formats = WITH_PROMPTS
    model_kind = CLASSIFIER
    evaluation_metrics = ("accuracy", "margin", "mean_reward")

    def count(self, example: Example) -> dict[str, float]:
        return {"pairs": 1}

    def loss(self, model: Model, batch: Batch) -> Sums:
        scores = model.logits(batch)(slice(None)).view(-1, 2)
        chosen, rejected = scores.unbind(1)
        losses = -logsigmoid(chosen - rejected - batch.column("margin"))
        losses = losses + self.settings.center_rewards_coefficient * (chosen + rejected).square()

        scores, margins = scores.detach(), (chosen - rejected).detach()
        lengths = send(torch.tensor(batch.segment_lengths), scores.device).view(-1, 2)
        metrics: dict[str, Metric] = {
            "accuracy": Mean((margins > 0).sum(), len(margins)),
            "margin": Mean(margins.sum(), len(margins)),
            "mean_reward": Mean(scores.sum(), scores.numel()),
            "min_reward": Extreme(scores.min(), "min"),
            "max_reward": Extreme(scores.max(), "max"),
            **length_metrics(lengths, margins),
        }
        return Sums({"pairs": losses.sum()}, metrics)

    def made_up(self, lengths: Sequence[int], supervised: float) -> list[Example]:
        """Neighbours make a pair, and one that is left over gets a short other side."""
        chosen, rejected = super().made_up(lengths[::2], supervised), [*lengths[1::2], 2]
        return [with_extras(made_up_pair(*sides), margin=0.0) for sides in zip(chosen, rejected, strict=False)]
