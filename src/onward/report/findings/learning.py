"""Findings about the loss. Each threshold is relative both to the curve's own noise and to its scale."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from onward.console import counted
from onward.report.findings.evidence import evidence_at
from onward.report.findings.finding import Finding
from onward.report.findings.spikes import spikes
from onward.report.findings.trend import window_of
from onward.report.parse.run_log import Curve, RunLog
from onward.report.parse.task_figures import MARGIN, in_training, learns_from_rewards, learns_preferences
from onward.report.series import current_loss, evaluation_losses, noise_of
from onward.report.wording import figure, place

_FEWEST_POINTS = 10


def learning_findings(run: RunLog) -> Iterator[Finding]:
    if learns_from_rewards(run):
        return  # a policy-gradient loss hovers around zero, however well the run goes
    logged = current_loss(run)
    loss = logged.finite()
    risen = _rise_that_stays(run, loss) or _blow_up(run, loss)
    # A loss of preferences starts without noise, and its batches differ more and more as the margins grow.
    start = float(np.median(loss.values[:3])) if learns_preferences(run) and len(loss) else None
    if start is not None and not _ends_above(loss, start):
        risen = None
    if divergence := risen or _never_finite_again(run, logged) or _collapse(run, loss):
        yield replace(divergence, message=divergence.message + evidence_at(run, divergence.step or 0))
        loss = loss.where(loss.steps < (divergence.step or 0))
    else:
        yield from list(_dead_gradient(run, loss)) or _no_learning(run, loss)
        for name, evaluated in evaluation_losses(run).items():
            yield from _overfitting(run, loss, evaluated.finite(), name)
    for spike in spikes(run, loss):
        if start is None or np.interp(spike.step or 0, loss.steps, loss.values) > 2 * start:
            yield spike


def _ends_above(loss: Curve, level: float) -> bool:
    late = loss.values[-window_of(loss) :]
    return bool(np.quantile(late, 0.25) > 1.1 * level)


def _never_finite_again(run: RunLog, loss: Curve) -> Finding | None:
    finite = np.flatnonzero(np.isfinite(loss.values))
    first_bad = finite[-1] + 1 if len(finite) else 0
    if len(loss) - first_bad < 2:
        return None
    step = loss.steps[first_bad]
    return Finding("divergence", step, f"The loss is never finite again from {place(run, step)} on.")


def _collapse(run: RunLog, loss: Curve) -> Finding | None:
    """Trainer hides a loss that is not finite, and logs 0 from then on."""
    if learns_preferences(run) and _has_a_margin_at_the_end(run):
        return None  # a hinge is exactly 0 once every margin is wide enough, and a sigmoid rounds to it
    real = np.flatnonzero(loss.values)
    if not len(real) or len(loss) - real[-1] <= 3:
        return None
    # A loss that was learned to zero came down by degrees.
    before = np.median(loss.values[real[-3:]])
    if before < max(0.05, 0.05 * loss.values[real[0]]):
        return None
    step = loss.steps[real[-1] + 1]
    message = f"The loss fell from about {figure(before)} to exactly 0 at {place(run, step)}, and stayed there."
    return Finding("divergence", step, f"{message} Some trainers log 0 for a loss that is not finite.")


def _has_a_margin_at_the_end(run: RunLog) -> bool:
    margin, loss = in_training(run, *MARGIN), run.curve("loss")
    return bool(len(margin) and len(loss) and margin.steps[-1] >= loss.steps[-1] and margin.values[-1] > 0)


def _rise_that_stays(run: RunLog, loss: Curve) -> Finding | None:
    if len(loss) < 5:
        return None
    size = int(np.clip(len(loss) // 20, 3, 25))
    stride = max(1, size // 3)
    windows = np.lib.stride_tricks.sliding_window_view(loss.values, size)[::-stride][::-1]
    levels = np.median(windows, axis=1)
    best, last = levels.min(), levels[-1]
    fallen = max(loss.values[:3].max(), levels[0]) - best
    # The noise of a diverged stretch is large itself, so it is taken from before the rise.
    noise = noise_of(loss.values[: max(_FEWEST_POINTS, (levels.argmin() + 3) * stride + size)])
    needed = max(0.25 * abs(best), 0.15 * fallen, noise * (2 + 9 / math.sqrt(size)))
    if last - best <= needed:
        return None
    calm = np.flatnonzero(levels <= best + needed / 2)[-1]
    calm_row = len(loss) - size - (len(levels) - 1 - calm) * stride
    step = loss.steps[calm_row + size // 2 + np.argmax(loss.values[calm_row + size // 2 :] > best + needed / 2)]
    message = f"The loss rose from {place(run, step)} and stayed up: it ends near {figure(last)}, after {figure(best)}"
    return Finding("divergence", step, f"{message} at its best.")


def _blow_up(run: RunLog, loss: Curve) -> Finding | None:
    """For a rise so early that there is no calm stretch to take the noise from."""
    highest_so_far = np.maximum.accumulate(np.abs(loss.values))[:-1]
    lowest_to_come = np.minimum.accumulate(loss.values[::-1])[::-1][1:]
    rows = np.flatnonzero(((lowest_to_come - 1) / 3 > highest_so_far)[:-2])
    if not len(rows):
        return None
    step, before, last = loss.steps[rows[0] + 1], loss.values[rows[0]], loss.values[-1]
    message = f"The loss blew up at {place(run, step)} and stayed up: it ends at {figure(last)}"
    return Finding("divergence", step, f"{message}, after {figure(before)}.")


def _dead_gradient(run: RunLog, loss: Curve) -> Iterator[Finding]:
    norms = run.curve("grad_norm")
    alive = np.flatnonzero(norms.values)
    if len(alive) and len(norms) - alive[-1] > 5 and len(loss) and loss.values[-1] > 0.05:
        step = norms.steps[alive[-1] + 1]
        message = f"The gradient norm is exactly 0 from {place(run, step)} on, at a loss of {figure(loss.values[-1])}."
        yield Finding("no_learning", step, message + evidence_at(run, step))


def _no_learning(run: RunLog, loss: Curve) -> Iterator[Finding]:
    if len(loss) < _FEWEST_POINTS:
        return
    count = max(3, len(loss) // 4)
    first, last = float(np.median(loss.values[:count])), float(np.median(loss.values[-count:]))
    noise, level = noise_of(loss.values), abs(first)
    doubt = 1.25 * noise * math.sqrt(2 / count)
    fell = first - last > max(0.002 * level, 3 * doubt)
    fell_at_once = any(
        loss.values[:early].mean() - last > max(0.005 * level, 4 * noise / math.sqrt(early) + doubt)
        for early in (1, 3, max(3, count // 5))
    )
    too_noisy_to_tell = max(0, first - last) + 2 * doubt > 0.07 * level
    fell_before_restart = run.curve("superseded_loss").values[:3].sum() / 3 - last > 0.05 * level + 4 * noise
    if fell or fell_at_once or fell_before_restart or too_noisy_to_tell or _evaluation_improved(run):
        return
    span = f"over {counted(len(loss), 'point')}, up to {place(run, loss.steps[-1])}"
    message = f"The loss did not fall: about {figure(first)} at the start and {figure(last)} at the end, {span}."
    yield Finding("no_learning", loss.steps[-1], message)


def _evaluation_improved(run: RunLog) -> bool:
    losses = [curve.finite().values for curve in evaluation_losses(run).values()]
    return any(
        values[0] - values[-1] > max(0.005 * abs(values[0]), 4 * noise_of(values)) for values in losses if len(values)
    )


def _overfitting(run: RunLog, loss: Curve, evaluated: Curve, name: str) -> Iterator[Finding]:
    if len(evaluated) < 3 or len(loss) < 2:
        return
    values = evaluated.values
    row = int(values.argmin())
    best, later = values[row], values[row + 1 :]
    needed = max(0.03 * abs(best), 0.02 * (values[0] - best), 4 * noise_of(values) * (len(values) >= 8))
    # One evaluation above the best may be chance, unless it is far above.
    if not len(later) or later[-2:].min() - best <= needed * (1 if len(later) > 1 else 3):
        return
    count = int(np.clip(len(loss) // 10, 1, 25))
    end_then = max(1, int(np.searchsorted(loss.steps, evaluated.steps[row], side="right")))
    then, now = np.median(loss.values[max(0, end_then - count) : end_then]), np.median(loss.values[-count:])
    if now < then:
        step, which = evaluated.steps[row], f" on {name}" if name else ""
        yield Finding(
            "overfitting",
            step,
            f"The evaluation loss{which} was lowest at {place(run, step)}, {figure(best)}, and has risen to "
            f"{figure(values[-1])}, while the training loss fell from {figure(then)} to {figure(now)}.",
        )
