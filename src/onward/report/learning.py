"""Findings about the loss. Each threshold is relative both to the curve's own noise and to its scale."""

import math
from collections.abc import Iterator

import numpy as np

from onward.logs.record import Curve, Floats, Mask, RunLog
from onward.report.finding import Finding
from onward.report.series import current_loss, evaluation_losses, in_blocks, noise_of
from onward.report.wording import counted, figure, place

_FEWEST_POINTS = 10


def learning_findings(run: RunLog) -> Iterator[Finding]:
    if "reward" in run.curves:
        return  # a policy-gradient loss hovers around zero, however well the run goes
    logged = current_loss(run)
    loss = logged.finite()
    divergence = _rise_that_stays(run, loss) or _never_finite_again(run, logged)
    if divergence:
        yield divergence
        loss = loss.where(loss.steps < (divergence.step or 0))
    else:
        yield from _no_learning(run, loss)
        for name, evaluated in evaluation_losses(run).items():
            yield from _overfitting(run, loss, evaluated.finite(), name)
    yield from _spikes(run, loss)


def _never_finite_again(run: RunLog, loss: Curve) -> Finding | None:
    finite = np.flatnonzero(np.isfinite(loss.values))
    first_bad = finite[-1] + 1 if len(finite) else 0
    if len(loss) - first_bad < 2:
        return None
    step = loss.steps[first_bad]
    return Finding("divergence", step, f"The loss is never finite again from {place(run, step)} on.")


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


def _spikes(run: RunLog, loss: Curve) -> Iterator[Finding]:
    if len(loss) < _FEWEST_POINTS:
        return
    size = int(np.clip(len(loss) // 10, 3, 20))
    level = _recent_level(loss.values, size)
    rows = np.flatnonzero(_stands_out(loss.values, level))
    for event in np.split(rows, np.flatnonzero(np.diff(rows) > size) + 1) if len(rows) else ():
        top = event[loss.values[event].argmax()]
        before = level[event[0]]
        back = np.flatnonzero(loss.values[top : top + 50 * size] < before + 0.2 * (loss.values[top] - before))
        after = f"was back by {place(run, loss.steps[top + back[0]])}" if len(back) else "did not come back soon"
        message = f"The loss leapt from about {figure(before)} to {figure(loss.values[top])}"
        yield Finding("spike", loss.steps[top], f"{message} at {place(run, loss.steps[top])}, and {after}.")


def _recent_level(values: Floats, size: int) -> Floats:
    """For each value, the median of the block before its own. On a falling curve that errs towards silence."""
    whole = len(values) // size * size
    medians = np.median(values[:whole].reshape(-1, size), axis=1)
    return np.repeat(np.concatenate([[values[:2].max()], medians]), size)[: len(values)]


def _stands_out(values: Floats, level: Floats) -> Mask:
    rise, height = values - level, np.abs(level)
    # Noise grows with the loss, so a loss that is positive throughout is judged by ratios.
    judged, excess = (np.log(values), np.log(values / level)) if values.min() > 0 else (values, rise)
    noise = _noise_at_each(judged)
    held = np.minimum(excess, np.minimum(np.roll(excess, 1), np.roll(excess, -1)))
    # A smoothed loss wanders further than the moves between neighbours suggest.
    beyond_noise = ((excess > 7 * noise) | (held > 4 * noise)) & (excess > 5 * np.quantile(excess, 0.7) / 0.52)
    # Hard batches come in every part of a run. A modest rise has to be well above those.
    usual_worst = np.median(in_blocks(np.abs(np.diff(judged)), (len(judged) - 1) // 5).max(axis=1))
    rare = (excess > 2.5 * usual_worst) | (rise > 0.5 * height)
    matters = rise > np.maximum(0.15 * height, 0.02 * np.median(np.abs(values[:3])))
    return np.asarray(beyond_noise & rare & matters)


def _noise_at_each(values: Floats) -> Floats:
    """Each quantile is divided by its value for normal noise, which makes it a standard deviation."""
    moves = np.abs(np.diff(values))
    noise = np.full(len(values), np.quantile(moves, 0.6) / 1.19)
    if len(moves) >= 100:
        # From the block before, since a spike would hide in the noise that it makes itself.
        local = np.quantile(in_blocks(moves, 50), 0.7, axis=1) / 1.47
        before = np.repeat(np.concatenate([local[:1], local[:-1]]), 50)
        noise = np.maximum(noise, np.pad(before, (len(values) - len(before), 0), mode="edge"))
    return np.asarray(noise * (1 + 6 / len(values)))  # few points give a rough measure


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
