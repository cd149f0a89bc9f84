"""Findings about preference tuning and reward models. A falling loss rules out none of them."""

from collections.abc import Iterator

from onward.report.findings.finding import Finding
from onward.report.findings.trend import Trend, trend_of
from onward.report.parse.run_log import Curve, RunLog
from onward.report.parse.task_figures import ACCURACY, MARGIN, TIED, held_out, in_training, learns_preferences
from onward.report.wording import figure, per_cent, place

CHOSEN_COLLAPSE = "chosen_collapse"
NO_MARGIN = "no_margin"
LENGTH_REWARD = "length_reward"

_FEWEST_POINTS = 10
_FEWEST_NATS = 2
_NEAR_CHANCE = 0.55
_ONE_SIDED = 0.85
_BEYOND_THE_DATA = 0.15


def preference_findings(run: RunLog) -> Iterator[Finding]:
    if not learns_preferences(run):
        return
    yield from _chosen_collapse(run)
    # Every run starts without a margin, and its warm-up may be long.
    if run.status == "complete" or not run.total_steps or (run.step or 0) >= run.total_steps / 3:
        yield from _no_margin(run)
    yield from _length_reward(run)


def _of_training(run: RunLog, *names: str, parts: int = 10) -> Trend | None:
    trend = trend_of(in_training(run, *names), parts)
    return trend if trend and trend.points >= _FEWEST_POINTS else None


def _last_held_out(run: RunLog, *names: str) -> float | None:
    """Only one from the later half of the run says how the model is now."""
    curve = held_out(run, *names)
    return float(curve.values[-1]) if len(curve) and curve.steps[-1] > (run.step or 0) / 2 else None


def _chosen_collapse(run: RunLog) -> Iterator[Finding]:
    """Some fall is usual, so the log-probability has to double."""
    evaluated = held_out(run, "logps/chosen")
    ends = Curve(evaluated.steps[[0, -1]], evaluated.values[[0, -1]]) if len(evaluated) else evaluated
    for which, trend in (("held-out chosen", trend_of(ends)), ("chosen", _of_training(run, "logps/chosen"))):
        if trend and trend.fell and trend.early - trend.late > max(abs(trend.early), _FEWEST_NATS):
            yield Finding(
                CHOSEN_COLLAPSE,
                trend.step,
                f"The probability of the {which} replies is collapsing: its logarithm fell from about "
                f"{figure(trend.early)} to {figure(trend.late)} by {place(run, trend.step)}. The model is forgetting "
                "good replies with the bad. Lower the learning rate, raise beta, or in DPO add sft_weight.",
            )
            return


def _no_margin(run: RunLog) -> Iterator[Finding]:
    margin, accuracy = _of_training(run, *MARGIN, parts=3), _of_training(run, *ACCURACY, parts=3)
    if not margin:
        return
    own_margin, own_accuracy = _last_held_out(run, *MARGIN), _last_held_out(run, *ACCURACY)
    in_sample = margin.late > 2 * margin.doubt or bool(accuracy and accuracy.late - 2 * accuracy.doubt > _NEAR_CHANCE)
    above_chance = own_accuracy is not None and own_accuracy > _NEAR_CHANCE
    if not in_sample and not above_chance:
        figures = _figures(margin.late, accuracy.late if accuracy else None)
        yield Finding(
            NO_MARGIN,
            margin.step,
            f"The chosen replies have no margin over the rejected ones: {figures} near {place(run, margin.step)}. "
            "Raise the learning rate or train for longer, and check with `onward data` that the chosen are the better.",
        )
    elif own_margin is not None and own_margin < 0.25 * margin.late and not above_chance:
        yield Finding(
            NO_MARGIN,
            margin.step,
            f"The held-out replies have next to no margin: {_figures(own_margin, own_accuracy)}, against a margin of "
            f"{figure(margin.late)} in training. The model learns its rows by heart: use more, or fewer epochs.",
        )


def _figures(margin: float, accuracy: float | None) -> str:
    return f"it is {figure(margin)}" + ("" if accuracy is None else f" at an accuracy of {per_cent(accuracy)}")


def _length_reward(run: RunLog) -> Iterator[Finding]:
    model, data, margin = (_last_held_out(run, *names) for names in (["longer/preferred"], ["longer/chosen"], MARGIN))
    pairs = "held-out pairs"
    if model is None:
        trends = [_of_training(run, *names) for names in (["longer/preferred"], ["longer/chosen"], MARGIN)]
        (model, data, margin), pairs = (trend.late if trend else None for trend in trends), "latest pairs"
    # A model that has not moved prefers neither reply, which is logged as never the longer.
    if model is None or data is None or abs(margin or 0) < TIED:
        return
    length, model, data = ("longer", model, data) if model > 0.5 else ("shorter", 1 - model, 1 - data)
    if model < _ONE_SIDED:
        return
    shares = f"prefers the {length} reply in {per_cent(model)} of the {pairs}, and the data in {per_cent(data)}"
    remedy = "Balance the lengths of the two sides, or in DPO use loss_type sigmoid_norm or simpo."
    if model - data >= _BEYOND_THE_DATA:
        yield Finding(LENGTH_REWARD, run.step, f"The model rewards length alone: it {shares}. {remedy}")
    else:
        message = f"The model {shares}, so length alone would give such an accuracy. {remedy}"
        yield Finding(LENGTH_REWARD, run.step, message, alarm=False)
