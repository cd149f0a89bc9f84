"""The charts of reinforcement learning and of preference tuning."""

import re
from collections.abc import Callable, Iterator

from onward.report.charts import Charts, Curves
from onward.report.html.parts import LineChart
from onward.report.parse.run_log import Curve, RunLog
from onward.report.parse.task_figures import (
    ACCURACY,
    MARGIN,
    held_out,
    held_out_sets,
    in_training,
    is_reward_model,
    learns_from_rewards,
    learns_preferences,
    samples_replies,
    without_ties,
)

_MOST_FUNCTIONS = 10


def reward_charts(charts: Charts) -> Iterator[LineChart]:
    def chart(title: str, unit: str, curves: Curves, scale: float = 1, from_zero: bool = True) -> Iterator[LineChart]:
        return charts.by_step(title, unit, _only(learns_from_rewards, curves), scale, from_zero)

    yield from chart("Reward", "mean", _both_sides("reward"), from_zero=False)
    yield from chart("Reward by function", "mean, before weighting", _functions, from_zero=False)
    yield from chart("Spread of reward", "standard deviation", _of_training(spread="reward_std"))
    yield from chart("Groups with no spread", "per cent", _of_training(share="frac_reward_zero_std"), 100)


def sampling_charts(charts: Charts) -> Iterator[LineChart]:
    def chart(title: str, unit: str, curves: Curves, scale: float = 1) -> Iterator[LineChart]:
        applies = _only(lambda run: samples_replies(run) or learns_from_rewards(run), curves)
        return charts.by_step(title, unit, applies, scale, from_zero=True)

    yield from chart("Length of replies", "tokens", _lengths)
    yield from chart("Replies that hit the limit", "per cent", _of_training(share="completions/clipped_ratio"), 100)
    yield from chart("Entropy", "nats a token", _of_training(entropy="entropy"))
    yield from chart("KL from the reference", "nats a token", _of_training(kl="kl"))
    yield from chart("Clipped tokens", "per cent", _unless_zero(_of_training(share="clip_ratio/region_mean")), 100)
    gaps = _of_training(mean="sampling/sampling_logp_difference/mean", largest="sampling/sampling_logp_difference/max")
    yield from chart("Gap between sampling and learning", "nats a token", gaps)


def preference_charts(charts: Charts) -> Iterator[LineChart]:
    def chart(title: str, unit: str, curves: Curves, scale: float = 1) -> Iterator[LineChart]:
        return charts.by_step(title, unit, _only(learns_preferences, curves), scale)

    scores = _only(is_reward_model, _of_training(mean="mean_reward", highest="max_reward", lowest="min_reward"))
    yield from chart("Margin", "chosen less rejected", _both_sides(*MARGIN))
    yield from chart("Preference accuracy", "per cent", _both_sides(*ACCURACY, ties=False), 100)
    yield from chart("Implicit rewards", "mean", _chosen_and_rejected("rewards"))
    yield from chart("Log-probability of replies", "nats", _chosen_and_rejected("logps"))
    yield from chart("Scores", "as the model gives them", scores)
    yield from chart("The longer reply is preferred", "per cent of pairs", _longer, 100)
    yield from chart("KL from the reference", "nats a reply", _both_sides("kl"))
    yield from chart("Entropy", "nats a token", _both_sides("entropy"))
    yield from chart("Token accuracy", "per cent", _both_sides("mean_token_accuracy"), 100)


def _only(applies: Callable[[RunLog], bool], curves: Curves) -> Curves:
    return lambda run: curves(run) if applies(run) else {}


def _unless_zero(curves: Curves) -> Curves:
    return lambda run: {label: curve for label, curve in curves(run).items() if curve.values.any()}


def _of_training(**names: str) -> Curves:
    return lambda run: {label: in_training(run, name) for label, name in names.items()}


def _both_sides(*names: str, ties: bool = True) -> Curves:
    training, evaluated = (in_training, held_out) if ties else (without_ties(in_training), without_ties(held_out))
    return lambda run: (
        {"training": training(run, *names)}
        | {f"held-out {name}".strip(): evaluated(run, *names, of_set=name) for name in ("", *held_out_sets(run))}
    )


def _chosen_and_rejected(group: str) -> Curves:
    return lambda run: {
        f"{lead}{side}": read(run, f"{group}/{side}")
        for lead, read in (("", in_training), ("held-out ", held_out))
        for side in ("chosen", "rejected")
    }


def _lengths(run: RunLog) -> dict[str, Curve]:
    mean = in_training(run, "completions/mean_length", "completion_length")
    return {"mean": mean} | _of_training(longest="completions/max_length", shortest="completions/min_length")(run)


def _longer(run: RunLog) -> dict[str, Curve]:
    read = without_ties(held_out if len(held_out(run, "longer/preferred")) > 2 else in_training)
    return {"by the model": read(run, "longer/preferred"), "by the data": read(run, "longer/chosen")}


def _functions(run: RunLog) -> dict[str, Curve]:
    """Older versions of TRL log a function's mean without `/mean`."""
    matches = (re.fullmatch("(?:train/)?rewards/(.+?)(?:/mean)?", key) for key in (*run.curves, *run.aliases))
    others = ("/std", "/clipped_ratio")
    curves = {match[1]: run.curve(match[0]) for match in matches if match and not match[1].endswith(others)}
    return dict(list(curves.items())[:_MOST_FUNCTIONS]) if len(curves) > 1 else {}
