"""Statistics of noisy curves that a few wild values do not upset."""

from itertools import pairwise

import numpy as np

from onward.report.parse.run_log import Curve, Floats, Indices, RunLog, family, own_key


def noise_of(values: Floats) -> float:
    """The standard deviation around the trend, from the differences between neighbours."""
    if len(values) < 3:
        return 0.0
    moves = np.diff(values)
    return float(np.median(np.abs(moves - np.median(moves)))) * 1.048


def in_blocks(values: Floats, size: int) -> Floats:
    """Rows of `size` values, counted back from the last. What is left over at the start is dropped."""
    return values[len(values) % size :].reshape(-1, size)


def per_step(totals: Curve, run: RunLog) -> Curve:
    """How fast a running total grew before each entry. An interval that holds a restart says nothing."""
    growth = Curve(totals.steps[1:], np.diff(totals.values) / np.diff(totals.steps))
    across = np.searchsorted(growth.steps, [restart.step for restart in run.restarts])
    usable = growth.values > 0
    usable[across[across < len(usable)]] = False
    return growth.where(usable)


def against(x: Curve, y: Curve) -> tuple[Floats, Floats]:
    """`y`'s values with `x`'s at the same steps, where `x` was logged on both sides of them."""
    if not len(x):
        return x.values, x.values
    y = y.where((y.steps >= x.steps[0]) & (y.steps <= x.steps[-1]))
    return np.interp(y.steps, x.steps, x.values), y.values


def extremes(values: Floats, buckets: int) -> Indices:
    """The places of the lowest and highest value in each bucket, so that thinning a curve keeps every spike."""
    if len(values) <= 2 * buckets:
        return np.arange(len(values))
    edges = np.linspace(0, len(values), buckets + 1).astype(int)
    places = [0, len(values) - 1]
    for first, end in pairwise(edges):
        places += [first + values[first:end].argmin(), first + values[first:end].argmax()]
    return np.unique(places)


def late_ceiling(x: Floats, y: Floats) -> float | None:
    """A top for the scale of losses, where those of the first tenth would leave the later ones under half of it."""
    if not len(x):
        return None
    is_late = x > x.min() + (x.max() - x.min()) / 10
    if len(np.unique(x[is_late])) < 3:
        return None
    low, high = float(y.min()), float(y[is_late].max())
    return high + (high - low) / 5 if low < high and float(y.max()) - low > 2 * (high - low) else None


def current_loss(run: RunLog) -> Curve:
    """Without the points of abandoned launches, which would zigzag with those that replaced them."""
    loss, stale = run.curve("loss"), run.curve("superseded_loss")
    return loss.where(~np.isin(loss.steps, stale.steps)) if len(stale) else loss


def evaluation_losses(run: RunLog) -> dict[str, Curve]:
    """By the name of the set; that of the only or overall one is empty."""
    return ({"": run.curves["eval_loss"]} if "eval_loss" in run.curves else {}) | family(run, "eval_loss")


def reply_curves(run: RunLog, metric: str) -> dict[str, Curve]:
    """One of `run.reply_metrics`, by the name of the set like the losses."""
    keys = {"": f"eval_{metric}"} | {name: f"eval_{name}_{metric}" for name in family(run, "eval_loss")}
    return {name: run.curves[own_key(key)] for name, key in keys.items() if own_key(key) in run.curves}


def throughput(run: RunLog) -> tuple[Curve, str]:
    """The best measure of speed that the log allows, and its unit."""
    for key, unit in (("tokens_per_second_per_device", "tokens/s/device"), ("tokens_per_second", "tokens/s")):
        if key in run.curves:
            return run.curves[key].finite(), unit
    for work, time, unit in (
        ("tokens", "device_seconds", "tokens/s/device"),
        ("tokens", "seconds", "tokens/s"),
        ("examples", "seconds", "examples/s"),
    ):
        done, spent = per_step(run.curve(work), run), per_step(run.curve(time), run)
        if len(done) and len(spent):
            return Curve(spent.steps, np.interp(spent.steps, done.steps, done.values) / spent.values), unit
    spent = per_step(run.curve("seconds"), run)
    return Curve(spent.steps, 1 / spent.values), f"{run.step_unit}s/s"
