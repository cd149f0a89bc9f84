"""The figures of reinforcement learning and of preference tuning. They keep TRL's names, which onward uses too."""

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from onward.report.parse.run_log import Curve, RunLog, family

MARGIN = ("rewards/margins", "margin")  # the second names are a reward model's
ACCURACY = ("rewards/accuracies", "accuracy")
TIED = 1e-5  # a smaller margin is rounding

_OF_SAMPLES = (
    r"entropy|kl|completion_length|completions/(clipped_ratio|(mean|min|max)_(terminated_)?length)"
    r"|clip_ratio(/\w+)?|sampling/.+"
)
_OF_REWARDS = r"reward|reward_std|frac_reward_zero_std|rewards/.+"
_OF_PREFERENCES = (
    r"rewards/(chosen|rejected|margins|accuracies)|(logps|logits)/(chosen|rejected)|longer/(chosen|preferred)"
    r"|margin|(mean|min|max)_reward|abs_log_ratio_per_token|kl|entropy|mean_token_accuracy"
    r"|nll_loss|log_odds_(chosen|ratio)"
)
# TRL logs NaN for a function that returned None throughout a step.
_UNSCORED = re.compile(r"non_finite/.*rewards/.+/(mean|std)")


def in_training(run: RunLog, *names: str) -> Curve:
    """The finite values of the first name that was logged. Trainer writes `train/` before it for a tracker."""
    return _first(run, [f"{prefix}{name}" for name in names for prefix in ("", "train/")])


def held_out(run: RunLog, *names: str, of_set: str = "") -> Curve:
    lead = f"{of_set}_" if of_set else ""
    return _first(run, [f"{prefix}{lead}{name}" for name in names for prefix in ("eval_", "eval/")])


def _first(run: RunLog, keys: list[str]) -> Curve:
    return next((curve.finite() for curve in map(run.curve, keys) if len(curve)), run.curve(""))


def without_ties(read: Callable[..., Curve]) -> Callable[..., Curve]:
    """A model that is still its reference prefers neither reply, which is logged as a share of 0."""

    def decided(run: RunLog, *names: str, **options: str) -> Curve:
        curve, margins = read(run, *names, **options), read(run, *MARGIN, **options)
        return curve.where(~np.isin(curve.steps, margins.steps[np.abs(margins.values) < TIED]))

    return decided


def held_out_sets(run: RunLog) -> list[str]:
    """Where there are several. GRPO has no held-out loss to tell them by."""
    matches = (re.fullmatch("eval[_/](.+)_reward_std", key) for key in run.curves)
    return list(dict.fromkeys([*family(run, "eval_loss"), *(match[1] for match in matches if match)]))


def _logs(run: RunLog, *names: str) -> bool:
    return bool(len(in_training(run, *names)) or len(held_out(run, *names)))


def is_reward_model(run: RunLog) -> bool:
    return _logs(run, "margin") and _logs(run, "max_reward")


def learns_preferences(run: RunLog) -> bool:
    return _logs(run, "rewards/chosen", "rewards/rejected", "logps/chosen") or is_reward_model(run)


def learns_from_rewards(run: RunLog) -> bool:
    """A reward model logs a mean reward too, but that is its output."""
    return ("reward" in run.curves or _logs(run, "frac_reward_zero_std")) and not learns_preferences(run)


def samples_replies(run: RunLog) -> bool:
    return _logs(run, "completions/mean_length", "completion_length")


def with_task_figures(run: RunLog) -> RunLog:
    """They are no longer `unchecked`. In any other kind of run, a name such as `kl` is the user's own."""
    known = [_OF_PREFERENCES] if learns_preferences(run) else []
    if learns_from_rewards(run):
        known += [_OF_REWARDS, _OF_SAMPLES]
        run = replace(run, curves={key: curve for key, curve in run.curves.items() if not _UNSCORED.fullmatch(key)})
    elif samples_replies(run):
        known.append(_OF_SAMPLES)
    if not known:
        return run
    sets = "|".join(["", *(re.escape(f"{name}_") for name in held_out_sets(run))])
    understood = re.compile(f"(train/|eval[_/]({sets}))?({'|'.join(known)})")
    return replace(run, unchecked=tuple(key for key in run.unchecked if not understood.fullmatch(key)))
