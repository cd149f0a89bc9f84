"""What a run of reinforcement learning or preference tuning has reached, which its loss does not tell."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from onward.report.findings.trend import trend_of
from onward.report.parse.run_log import RunLog
from onward.report.parse.task_figures import (
    ACCURACY,
    MARGIN,
    held_out,
    in_training,
    learns_from_rewards,
    learns_preferences,
)
from onward.report.wording import figure, per_cent


class TaskResult(NamedTuple):
    key: str  # in the JSON
    label: str
    first: float | None
    last: float
    write: Callable[[float], str]


def task_results(run: RunLog) -> Iterator[TaskResult]:
    """One step's figure depends on its rows, so those of training are means of the first and the last steps."""
    wanted: dict[str, tuple[tuple[str, ...], Callable[[float], str]]] = {}
    if learns_from_rewards(run):
        wanted = {"reward": (("reward",), figure)}
    elif learns_preferences(run):
        wanted = {"margin": (MARGIN, figure), "preference accuracy": (ACCURACY, per_cent)}
    for label, (names, write) in wanted.items():
        key = label.replace(" ", "_")
        has_start = names != ACCURACY  # at first every pair is a tie, and counts as wrong
        if trend := trend_of(in_training(run, *names)):
            first = trend.early if has_start and trend.points > 1 else None
            yield TaskResult(key, label.capitalize(), first, trend.late, write)
        if len(values := held_out(run, *names).values):
            first = float(values[0]) if has_start and len(values) > 1 else None
            yield TaskResult(f"eval_{key}", f"Held-out {label}", first, float(values[-1]), write)


def results_in_words(run: RunLog, *, with_first: bool = True) -> dict[str, str]:
    return {
        label: write(last) + (f", from {write(first)}" if with_first and first is not None else "")
        for _, label, first, last, write in task_results(run)
    }
