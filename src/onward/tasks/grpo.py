"""`task: grpo`. Each prompt is answered several times, and a reply is learnt as far as it beats its group.

A token's loss is  -min(r A, clip(r, 1 - epsilon, 1 + epsilon_high) A) + beta r (exp(d) - d - 1),  where A is its
reply's advantage, r its probability over the one that it was sampled with, and d = log p_reference - log p.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from onward.engine.examples import IGNORED, Example, count_targets
from onward.engine.metrics import Extreme, Mean, Metric
from onward.generation.scoring import Reply
from onward.models.collate import PackedBatch
from onward.settings.schema import Settings
from onward.tasks.base import Model, Preparation, Sums
from onward.tasks.on_policy import OnPolicyTask, example_of
from onward.tasks.rewards import Rewards

_PER_TOKEN = ("advantage", "weight", "sampled", "old", "reference")


class Grpo(OnPolicyTask):
    evaluates_loss = False
    evaluation_metrics = ("reward",)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.samples_per_row, self.steps_per_preparation = settings.num_generations, settings.num_iterations
        self.keeps_initial_weights = bool(settings.beta) and not settings.ref_model
        self.rewards = Rewards(settings, self.reward_models)

    def check_rows(self, replies: Sequence[Reply]) -> None:
        self.rewards.try_on(replies)

    def prepare(self, rows: Sequence[Example], preparation: Preparation) -> Sequence[Example]:
        replies = self.sample(rows, preparation)
        advantages = self.rewards.advantages(replies, preparation)
        if preparation.step is None:
            return []
        examples = [self._example(reply, advantage) for reply, advantage in zip(replies, advantages, strict=True)]
        learnt = [example for example in examples if count_targets(example)]
        if learnt and self.steps_per_preparation > 1:
            learnt = _with("old", learnt, preparation.logprobs(learnt, self.temperature))
        if learnt and self.settings.beta:
            learnt = _with("reference", learnt, preparation.reference_logprobs(learnt, self.temperature))
        return [*learnt, *(example for example in examples if not count_targets(example))]

    def _example(self, reply: Reply, advantage: float) -> Example:
        """One that can give no gradient keeps its share of the divisor, and has no targets."""
        settings, example, length = self.settings, example_of(reply), len(reply.completion.token_ids)
        is_masked = settings.mask_truncated_completions and not reply.completion.finished
        share = {"dapo": 0 if is_masked else length, "grpo": 1, "dr_grpo": settings.completion_limit}
        extras: dict[str, Any] = {"share": share[str(settings.loss_type)]}
        if is_masked or not (advantage or settings.beta):
            return replace(example, labels=np.full_like(example.labels, IGNORED), extras=extras)
        extras["advantage"] = np.full(length, advantage)
        extras["weight"] = np.full(length, 1 / length if settings.loss_type == "grpo" else 1.0)
        extras["sampled"] = np.array(reply.completion.logprobs)
        return replace(example, extras=extras)

    def count(self, example: Example) -> dict[str, float]:
        return {"completions": example.extras["share"]}

    def loss(self, model: Model, batch: PackedBatch) -> Sums:
        settings, tokens = self.settings, batch.target_count
        logprobs, advantages = model.score(batch, temperature=self.temperature).logprobs, batch.per_target("advantage")
        old = batch.per_target("old") if self.steps_per_preparation > 1 else logprobs.detach()
        ratio = (logprobs - old).exp()
        low, high = 1 - settings.epsilon, 1 + (settings.epsilon_high or settings.epsilon)
        losses = -torch.minimum(ratio * advantages, ratio.clamp(low, high) * advantages)

        gaps = (old - batch.per_target("sampled")).abs()
        too_low, too_high = ((ratio < low) & (advantages < 0)).sum(), ((ratio > high) & (advantages > 0)).sum()
        metrics: dict[str, Metric] = {
            "sampling/sampling_logp_difference/mean": Mean(gaps.sum(), tokens),
            "sampling/sampling_logp_difference/max": Extreme(gaps.max(), "max"),
            "clip_ratio/low_mean": Mean(too_low, tokens),
            "clip_ratio/high_mean": Mean(too_high, tokens),
            "clip_ratio/region_mean": Mean(too_low + too_high, tokens),
        }
        if settings.beta:
            d = batch.per_target("reference") - logprobs
            kl = ratio * (d.expm1() - d)
            losses = losses + settings.beta * kl
            metrics["kl"] = Mean(kl.detach().sum(), tokens)
        return Sums({"completions": (losses * batch.per_target("weight")).sum()}, metrics)

    def made_up(self, lengths: Sequence[int], supervised: float) -> list[Example]:
        return [
            replace(one, extras={"share": 1, **dict.fromkeys(_PER_TOKEN, np.ones(count_targets(one)))})
            for one in super().made_up(lengths, supervised)
        ]


def _with(name: str, examples: Sequence[Example], values: Sequence[np.ndarray]) -> list[Example]:
    return [replace(one, extras={**one.extras, name: value}) for one, value in zip(examples, values, strict=True)]
