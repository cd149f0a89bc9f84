"""Which step each row belongs to, and where the steps show a restart."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from onward.logs.columns import Column, joined
from onward.logs.names import Meaning
from onward.logs.record import Curve, Floats, Indices, Mask, StepUnit

_LARGEST_STEP = 2.0**53


@dataclass(frozen=True)
class Axis:
    unit: StepUnit
    steps: Column
    counted_by_epoch: bool = False  # the log's own counter starts again in every epoch


def axis_of(fields: Mapping[str, list[Column]], points: Column) -> Axis:
    """The step if the points have one, else the epoch, else the record's place."""
    steps, epochs = _coalesced(fields.get("step", []), points), _coalesced(fields.get("epoch", []), points)
    if steps is not None:
        through = _through_epochs(steps, epochs, points) if epochs is not None else None
        return Axis("step", steps) if through is None else Axis("step", through, counted_by_epoch=True)
    if epochs is not None and _tell_points_apart(epochs, points):
        return Axis("epoch", epochs)
    return Axis("record", Column("record", Meaning("step"), points.places, np.arange(1.0, len(points) + 1)))


def _coalesced(columns: list[Column], points: Column) -> Column | None:
    """One log may say `iter` in some rows and `step` in others. None unless most points have a value."""
    if not columns:
        return None
    merged = joined(sorted(columns, key=lambda column: column.meaning.rank))
    merged = merged.where(np.abs(merged.values) < _LARGEST_STEP)
    return merged if 2 * np.isfinite(merged.at(points.places)).sum() >= len(points) else None


def _through_epochs(steps: Column, epochs: Column, points: Column) -> Column | None:
    falls = np.diff(steps.at(points.places)) < 0
    if not falls.any() or not (np.diff(epochs.at(points.places))[falls] >= 1).all():
        return None
    epoch = np.floor(epochs.at(steps.places))
    in_an_epoch = steps.values.max() + (steps.values.min() == 0)
    through = replace(steps, values=steps.values + (epoch - np.nanmin(epoch)) * in_an_epoch)
    return through.where(np.isfinite(epoch))


def _tell_points_apart(epochs: Column, points: Column) -> bool:
    """Trainer rounds the epoch that it prints, so that many records may share one."""
    at_points = epochs.at(points.places)
    shared = int(((np.diff(at_points) == 0) & (np.diff(points.values) != 0)).sum())
    whole = bool((epochs.values % 1 == 0).all())
    return shared <= (len(points) // 4 if whole else 0)


def last_at_each_step(steps: Floats) -> Indices | slice:
    """Picks the rows that count, in the order of their steps."""
    if (np.diff(steps) > 0).all():
        return slice(None)
    return len(steps) - 1 - np.unique(steps[::-1], return_index=True)[1]


def merged(steps: Floats, values: Floats) -> Curve:
    rows = last_at_each_step(steps)
    return Curve(steps[rows], values[rows])


def restart_rows(steps: Floats) -> Indices:
    """The rows, in the file's order, at which the steps go back.

    Ranks that write to one file also repeat steps and overtake each other, but all the time and by about as much.
    """
    moves = np.diff(steps)
    backs = np.flatnonzero(moves <= 0)
    if not len(backs):
        return backs
    near = np.searchsorted(backs, backs + 8, side="right") - np.searchsorted(backs, backs - 8)
    sizes = np.pad(-moves[backs], 1)
    usual_move = np.median(moves[moves > 0]) if (moves > 0).any() else 1
    stands_out = sizes[1:-1] > 3 * np.maximum(np.maximum(sizes[:-2], sizes[2:]), usual_move)
    return backs[(near < 3) | stands_out] + 1


def superseded(steps: Floats, restarts: Indices) -> Mask:
    """Marks the rows whose steps a later start went through again, whether or not it logged those very steps."""
    distinct, position = np.unique(steps, return_inverse=True)
    covered, stale = np.zeros(len(distinct), bool), np.zeros(len(steps), bool)
    bounds = [0, *restarts, len(steps)]
    for first, end in zip(bounds[-2::-1], bounds[:0:-1], strict=True):
        mine = position[first:end]
        stale[first:end] = covered[mine]
        covered[mine.min() : mine.max() + 1] = True
    return stale
