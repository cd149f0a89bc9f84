"""Findings about a run that learns from the rewards of its own replies, whose loss tells nothing."""

from collections.abc import Iterator

import numpy as np

from onward.report.findings.finding import Finding
from onward.report.findings.trend import trend_of, window_of
from onward.report.parse.run_log import Curve, RunLog
from onward.report.parse.task_figures import held_out, in_training, learns_from_rewards, samples_replies
from onward.report.series import in_blocks, noise_of
from onward.report.wording import NO_SPREAD_REMEDY, figure, per_cent, place

NO_SPREAD = "no_reward_spread"
TRUNCATED = "truncated_replies"
ENTROPY_COLLAPSE = "entropy_collapse"

_FEWEST_POINTS = 5
_FEWEST_FOR_A_TREND = 20
_MOST_EQUAL_GROUPS = 0.9
_TRUNCATED_NOTE, _TRUNCATED_ALARM = 0.2, 0.5
_COLLAPSED_SHARE, _COLLAPSED_NATS = 0.2, 0.15  # an entropy has collapsed below both


def reinforcement_findings(run: RunLog) -> Iterator[Finding]:
    if samples_replies(run):
        yield from _truncated(run)
    if learns_from_rewards(run):
        yield from list(_no_spread(run)) or list(_reward_fell(run)) or _no_gain(run)
        yield from _entropy_collapse(run)


def _is_solved(run: RunLog) -> bool:
    """The reward rose, and now differs little between prompts: for rewards of 0 or 1, nine replies in ten are right."""
    rewards = in_training(run, "reward")
    reward, spread = trend_of(rewards), trend_of(in_training(run, "reward_std"))
    return bool(reward and spread and reward.rose and 3 * spread.late <= reward.late - min(0, rewards.values.min()))


def _no_spread(run: RunLog) -> Iterator[Finding]:
    equal = in_training(run, "frac_reward_zero_std")
    if not len(equal):  # older versions of TRL log only the deviation
        deviations = in_training(run, "reward_std")
        equal = Curve(deviations.steps, (deviations.values == 0).astype(float))
    share, reward = trend_of(equal), trend_of(in_training(run, "reward"))
    if not share or (share.points < _FEWEST_POINTS and run.status not in ("complete", "failed")):
        return
    at = f", at a reward of {figure(reward.late)}" if reward else ""
    if (equal.values == 1).all():
        message = f"No group ever had a spread of reward, up to {place(run, share.step)}{at}, so nothing was learnt."
        yield Finding(NO_SPREAD, equal.steps[0], f"{message} {NO_SPREAD_REMEDY}")
    elif share.late >= _MOST_EQUAL_GROUPS and share.points >= _FEWEST_POINTS:
        message = f"Near {place(run, share.step)}, {per_cent(share.late)} of the groups have no spread of reward{at}."
        if _is_solved(run):
            advice = "The model has learnt what these prompts teach, and needs harder ones to learn more."
            yield Finding(NO_SPREAD, share.step, f"{message} {advice}", alarm=False)
        else:
            yield Finding(NO_SPREAD, share.step, f"{message} Such a group teaches nothing. {NO_SPREAD_REMEDY}")
            yield from _reward_fell(run)


def _reward_fell(run: RunLog) -> Iterator[Finding]:
    curve = in_training(run, "reward")
    if len(curve) < _FEWEST_FOR_A_TREND:
        return
    size = window_of(curve)
    blocks = in_blocks(curve.values, size)
    levels = blocks.mean(axis=1)
    top = int(levels.argmax())
    noise = max(noise_of(curve.values), float(np.median(blocks.std(axis=1))), blocks[top].std()) / size**0.5
    if levels[top] - levels[-1] > max(0.25 * abs(levels[top]), 0.25 * np.ptp(levels), 7 * noise):
        step = in_blocks(curve.steps, size)[top, -1]
        fall = f"from about {figure(levels[top])} at {place(run, step)} to {figure(levels[-1])} at the end"
        yield Finding("divergence", step, f"The reward fell {fall}. Lower the learning rate, or raise beta.")


def _no_gain(run: RunLog) -> Iterator[Finding]:
    """Only a note, since a step's reward depends on its prompts, and a slow gain hides in that noise."""
    reward, evaluated = trend_of(in_training(run, "reward")), trend_of(held_out(run, "reward"))
    if reward and reward.points >= _FEWEST_FOR_A_TREND and not reward.rose and not (evaluated and evaluated.rose):
        levels = f"about {figure(reward.early)} at the start and {figure(reward.late)} near {place(run, reward.step)}"
        yield Finding("no_learning", reward.step, f"The reward has not risen beyond its noise: {levels}.", alarm=False)


def _truncated(run: RunLog) -> Iterator[Finding]:
    share = trend_of(in_training(run, "completions/clipped_ratio"))
    if share and share.late >= _TRUNCATED_NOTE:
        before = f", after {per_cent(share.early)} at the start" if share.points > 1 and share.rose else ""
        otherwise = " If not, give a lower reward to replies that do not stop." if learns_from_rewards(run) else ""
        yield Finding(
            TRUNCATED,
            share.step,
            f"Near {place(run, share.step)}, {per_cent(share.late)} of the sampled replies hit the limit of their "
            f"length{before}, and were cut off. If good answers are that long, raise max_completion_length.{otherwise}",
            alarm=share.late >= _TRUNCATED_ALARM,
        )


def _entropy_collapse(run: RunLog) -> Iterator[Finding]:
    curve = in_training(run, "entropy")
    entropy = trend_of(curve)
    if not entropy or entropy.points < _FEWEST_POINTS:
        return
    start = max(entropy.early, curve.values[:3].mean())  # a collapse may be over within the first tenth
    floor = min(_COLLAPSED_SHARE * start, _COLLAPSED_NATS)
    if entropy.late >= floor:
        return
    step = curve.steps[np.argmax(curve.values < floor)]
    message = (
        f"The entropy collapsed from about {figure(start)} to {figure(entropy.late)} nats a token, "
        f"from {place(run, step)} on, so the model hardly tries other replies."
    )
    if _is_solved(run):
        yield Finding(ENTROPY_COLLAPSE, step, f"{message} That is usual once a task is learnt.", alarm=False)
    else:
        remedy = "Lower the learning rate, or raise temperature, epsilon_high or beta."
        yield Finding(ENTROPY_COLLAPSE, step, f"{message} {remedy}")
