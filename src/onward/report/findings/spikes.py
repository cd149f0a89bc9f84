"""Leaps of the loss, told apart from the hard batches that every noisy run has."""

import math

import numpy as np

from onward.report.findings.finding import Finding
from onward.report.parse.run_log import Curve, Floats, Mask, RunLog
from onward.report.series import in_blocks, noise_of
from onward.report.wording import figure, place

_FEWEST_POINTS = 8
_CHANCE = 0.001  # that noise alone exceeds its estimated reach, anywhere in a run
_HEAVIEST_TAIL = 1.5  # a little above that of Student's t with 3 degrees of freedom


def spikes(run: RunLog, loss: Curve) -> list[Finding]:
    """The largest first, since a report lists only a few."""
    if len(loss) < _FEWEST_POINTS:
        return []
    size = int(np.clip(len(loss) // 10, 3, 20))
    latest = _recent_level(loss.values, size)
    # A spike that builds up over many steps lifts the latest level with it.
    level = np.minimum(latest, np.pad(latest[:-size], (size, 0), mode="edge"))
    rows = np.flatnonzero(_stands_out(loss.values, level, latest))
    found = []
    for event in np.split(rows, np.flatnonzero(np.diff(rows) > size) + 1) if len(rows) else ():
        top = event[loss.values[event].argmax()]
        # `level` lags on a falling curve, and the values just before are lifted by a spike that builds up.
        just_before = loss.values[max(0, event[0] - 3) : max(1, event[0])]
        before, step = min(level[event[0]], np.median(just_before)), loss.steps[top]
        rise = loss.values[top] - before
        back = np.flatnonzero(loss.values[top : top + 50 * size] < before + 0.2 * rise)
        after = f"was back by {place(run, loss.steps[top + back[0]])}" if len(back) else "did not come back soon"
        message = f"The loss leapt from about {figure(before)} to {figure(loss.values[top])} at {place(run, step)}"
        found.append((rise, Finding("spike", step, f"{message}, and {after}.")))
    return [finding for _, finding in sorted(found, key=lambda pair: -pair[0])]


def _recent_level(values: Floats, size: int) -> Floats:
    """For each value, the median of those just before it. On a falling curve that errs towards silence."""
    stride = 1 + min(size - 1, len(values) // 10_000)
    medians = np.median(np.lib.stride_tricks.sliding_window_view(values, size)[::stride], axis=1)
    return np.concatenate([np.full(size, values[:2].max()), np.repeat(medians, stride)])[: len(values)]


def _stands_out(values: Floats, level: Floats, latest: Floats) -> Mask:
    rise, height = values - level, np.abs(level)
    start = np.median(np.abs(values[:3]))
    slight = 0.02 * start
    judged = values
    if values.min() >= 0 and slight > 0:
        # Noise grows with the loss, so ratios are judged. The offset keeps them sane where the loss nears zero.
        judged, level, latest = (np.log(curve + slight / 4) for curve in (values, level, latest))
    excess = judged - level
    noise = _noise_at_each(judged)
    held = np.minimum(excess, np.minimum(np.roll(excess, 1), np.roll(excess, -1)))
    # A smoothed loss wanders further than the moves between neighbours suggest.
    beyond_drift = excess > 5 * np.quantile(judged - latest, 0.7) / 0.52
    # Once nearly everything is learned, one wrong example multiplies the loss of its batch.
    hard_batch = (height < 0.05 * start) & (rise < start / 3)
    # A short run says little about its tail, and frequent spikes must not be mistaken for one.
    reach = np.clip(_reach_of_tail(judged), 7 * noise, max(7, 0.8 * math.sqrt(len(values))) * noise)
    alone = (excess > reach) & ~hard_batch
    beyond_noise = alone | (held > 4 * noise)
    return np.asarray(beyond_noise & beyond_drift & (rise > np.maximum(0.15 * height, slight)))


def _reach_of_tail(values: Floats) -> float:
    """The highest that noise may take a single value, by Pickands' estimate of a tail.

    From one quantile to that of a quarter as many values, the gaps shrink for normal noise and grow for heavy tails.
    """
    if len(values) < 100:
        return 0
    above = values[1:-1] - (values[:-2] + values[2:]) / 2
    share = max(1 / 64, 3 / len(values))
    low, middle, high = np.quantile(above, 1 - share * np.array([16, 4, 1]))
    if middle <= low:
        return 0
    growth = min((high - middle) / (middle - low), _HEAVIEST_TAIL)
    gaps = round(math.log(4 * share * len(values) / _CHANCE, 4))
    return float(middle + (middle - low) * (growth ** np.arange(1, gaps + 1)).sum())


def _noise_at_each(values: Floats) -> Floats:
    """Each quantile is divided by its value for normal noise, which makes it a standard deviation."""
    if len(values) <= 100:
        # Few points give a rough measure, and their moves are mostly the trend.
        return np.full(len(values), noise_of(values) * (1 + 10 / len(values)))
    moves = np.abs(np.diff(values))
    # From the block before, since a spike would hide in the noise that it makes itself.
    local = np.quantile(in_blocks(moves, 50), 0.7, axis=1) / 1.47
    before = np.repeat(np.concatenate([local[:1], local[:-1]]), 50)
    overall = np.quantile(moves, 0.6) / 1.19
    return np.asarray(np.maximum(overall, np.pad(before, (len(values) - len(before), 0), mode="edge")))
