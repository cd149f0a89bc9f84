"""`task: reward`. A model with one output learns to score the chosen reply above the rejected one.

A pair's loss is  -log sigmoid(s_chosen - s_rejected - margin) + center_rewards_coefficient (s_chosen + s_rejected)^2.
"""

from collections.abc import Sequence

from torch.nn.functional import logsigmoid

from onward.data.formats.catalogue import WITH_PROMPTS
from onward.engine.examples import Example
from onward.engine.metrics import Extreme, Mean, Metric
from onward.models.collate import PaddedBatch
from onward.models.kinds import CLASSIFIER
from onward.tasks.base import Model, Sums, Task
from onward.tasks.preference import length_metrics, made_up_pair, with_extras


class Reward(Task):
    formats = WITH_PROMPTS
    model_kind = CLASSIFIER
    evaluation_metrics = ("accuracy", "margin", "mean_reward")

    def count(self, example: Example) -> dict[str, float]:
        return {"pairs": 1}

    def loss(self, model: Model, batch: PaddedBatch) -> Sums:
        scores = model.logits(batch)(slice(None)).view(-1, 2)
        chosen, rejected = scores.unbind(1)
        losses = -logsigmoid(chosen - rejected - batch.column("margin"))
        losses = losses + self.settings.center_rewards_coefficient * (chosen + rejected).square()

        scores, margins = scores.detach(), (chosen - rejected).detach()
        metrics: dict[str, Metric] = {
            "accuracy": Mean((margins > 0).sum(), len(margins)),
            "margin": Mean(margins.sum(), len(margins)),
            "mean_reward": Mean(scores.sum(), scores.numel()),
            "min_reward": Extreme(scores.min(), "min"),
            "max_reward": Extreme(scores.max(), "max"),
            **length_metrics(batch.attention_mask.sum(1).view(-1, 2), margins),
        }
        return Sums({"pairs": losses.sum()}, metrics)

    def made_up(self, lengths: Sequence[int], supervised: float) -> list[Example]:
        """A pair's length is that of its two rows with their padding."""
        chosen = super().made_up([max(2, length // 2) for length in lengths], supervised)
        return [with_extras(made_up_pair(one, len(one.input_ids)), margin=0.0) for one in chosen]
