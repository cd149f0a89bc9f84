"""From a step's replies to their rewards, and from those to each reply's advantage over its group."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from onward.engine.metrics import Mean, Metric
from onward.generation.scoring import ModelReward, Reply, ReplyScorer, ReplyScores, TrainerState
from onward.settings.schema import Settings
from onward.tasks.base import Preparation

_DAMPING = 1e-4  # added to the standard deviation, as in TRL


class Rewards:
    def __init__(self, settings: Settings, models: Mapping[str, ModelReward]) -> None:
        self._settings = settings
        self.scorer = ReplyScorer(
            settings.reward_funcs, "reward_funcs", decides_result=True, limit=settings.reward_limit, models=models
        )

    def try_on(self, replies: Sequence[Reply]) -> None:
        self.scorer.check_answers([reply.question.answer for reply in replies])
        self.scorer(replies, TrainerState())

    def advantages(self, replies: Sequence[Reply], preparation: Preparation) -> list[float]:
        """Also logs the rewards, and records the samples."""
        settings = self._settings
        scores = preparation.score(self.scorer, replies, settings.num_generations)
        table = np.array(list(scores.by_name.values()), dtype=np.float64)  # None becomes NaN
        weights = np.array(settings.reward_weights or [1.0] * len(table))[:, None]
        totals = np.where(np.isnan(table).all(0), np.nan, np.nansum(table * weights, axis=0))
        groups = totals.reshape(-1, settings.num_generations)
        advantages: list[float] = advantages_of(groups, settings.scale_rewards).flatten().tolist()

        figures = _spread("reward", "reward_std", totals)
        figures["frac_reward_zero_std"] = Mean(sum(not _deviation(group) for group in groups), len(groups))
        for name, row in zip(scores.by_name, table, strict=True):
            figures |= _spread(f"rewards/{name}/mean", f"rewards/{name}/std", row)
        logged = {name: Mean(sum(values), len(values)) for name, values in scores.logged.items()}
        preparation.log({**logged, **figures})
        preparation.record(replies, _columns(scores, totals, advantages))
        return advantages


def advantages_of(groups: NDArray[np.float64], scale: str) -> NDArray[np.float64]:
    """A reply that nothing scored is NaN. It has no advantage, and no part in the mean or the deviation."""
    advantages = np.zeros_like(groups)
    for group, own in zip(groups, advantages, strict=True):
        if deviation := _deviation(group):
            divisor = {"group": deviation + _DAMPING, "batch": _deviation(groups) + _DAMPING, "none": 1.0}[scale]
            own[:] = np.nan_to_num((group - np.nanmean(group)) / divisor)
    return advantages


def _deviation(rewards: NDArray[np.float64]) -> float:
    """Exactly 0 for equal rewards, whose mean may be a rounding away from them."""
    given = rewards[~np.isnan(rewards)]
    return float(given.std(ddof=1)) if len(set(given.tolist())) > 1 else 0.0


def _spread(mean: str, deviation: str, rewards: NDArray[np.float64]) -> dict[str, Metric]:
    count = int(np.count_nonzero(~np.isnan(rewards)))
    return {mean: Mean(float(np.nansum(rewards)), count), deviation: Mean(_deviation(rewards), min(1, count))}


def _columns(scores: ReplyScores, totals: NDArray[np.float64], advantages: list[float]) -> dict[str, list[object]]:
    extra = {name: values for name, values in scores.extra_columns.items() if len(values) == len(totals)}
    own: dict[str, list[object]] = {
        "reward": [None if np.isnan(total) else float(total) for total in totals],
        "advantage": list(advantages),
        "rewards": [dict(zip(scores.by_name, row, strict=True)) for row in zip(*scores.by_name.values(), strict=True)],
    }
    return own | {name: values for name, values in extra.items() if name not in own}
