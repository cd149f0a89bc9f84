"""Which step each row belongs to, and where the steps show a restart."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from onward.report.parse.columns import Column, joined
from onward.report.parse.names import OTHER, Meaning, may_be_a_step
from onward.report.parse.run_log import Curve, Floats, Indices, Mask, StepUnit

FieldColumns = Mapping[str, list[Column]]

_LARGEST_STEP = 2.0**53
_LARGEST_GUESSED_STEP = 1e9  # a larger count is a date, or tokens


@dataclass(frozen=True)
class StepAxis:
    unit: StepUnit
    steps: Column
    total_steps: int | None = None
    guessed: str | None = None  # the name of the column that was taken for the step by its values
    assumptions: tuple[str, ...] = ()

    def of(self, column: Column, points: Column) -> Floats:
        """The step of each of the column's rows. A row that has none belongs to the last point before it."""
        steps = self.steps.at(column.places)
        if np.isfinite(steps).all():
            return steps
        before = np.concatenate([[0], self.steps.at(points.places)])[np.searchsorted(points.places, column.places)]
        return np.where(np.isfinite(steps), steps, before)


def axis_of(fields: FieldColumns, points: Column) -> StepAxis:
    """The step if the points have one, else the epoch, else the record's place."""
    named, epochs = fields.get("step", []), epochs_at(fields, points.places)
    if steps := _coalesced(named, points) or _steps_from_headings(fields, points):
        return _through_epochs(StepAxis("step", steps, _total(fields, "total_steps")), fields, points)
    unknown = [column for column in fields.get(OTHER.field, []) if may_be_a_step(column.name)]
    for column in [*fields.get("counter", []), *unknown]:
        steps = _coalesced([*named, replace(column, meaning=Meaning("step", rank=99))], points)
        if steps and _counts_up(steps.at(points.places), epochs):
            what = repr(column.name) if column.meaning == OTHER else "A number with no name"
            total = _total(fields, "counter_total") or _total(fields, "total_steps")
            axis = StepAxis("step", steps, total, column.name, (f"{what} counts up, and is read as the step.",))
            return _through_epochs(axis, fields, points)
    by_epoch = _coalesced(fields.get("epoch", []), points) or _epochs_from_headings(fields, points)
    if by_epoch and _tell_points_apart(by_epoch, points):
        return StepAxis("epoch", by_epoch)
    return StepAxis("record", Column("record", Meaning("step"), points.places, np.arange(1.0, len(points) + 1)))


def _total(fields: FieldColumns, field: str) -> int | None:
    if field not in fields:
        return None
    last = max(fields[field], key=len).values[-1]
    return int(last) if last > 0 else None


def _coalesced(columns: list[Column], points: Column) -> Column | None:
    """One log may say `iter` in some rows and `step` in others. None unless most points have a value."""
    if not columns:
        return None
    merged = joined(sorted(columns, key=lambda column: column.meaning.rank))
    merged = merged.where(np.abs(merged.values) < _LARGEST_STEP)
    return merged if 2 * np.isfinite(merged.at(points.places)).sum() >= len(points) else None


def _counts_up(values: Floats, epochs: Floats) -> bool:
    """A rank, a line number or the day of the month may stand where other logs have the step."""
    known = np.isfinite(values)
    values, epochs = values[known], epochs[known]
    moves = np.diff(values)
    rises, falls = (moves > 0).sum(), ((moves < 0) & ~(np.diff(epochs) >= 1)).sum()
    if (values % 1 != 0).any() or values.max() >= _LARGEST_GUESSED_STEP or 16 * rises <= len(moves):
        return False
    return bool(5 * falls <= min(rises, len(np.unique(values))))


def epochs_at(fields: FieldColumns, places: Indices) -> Floats:
    """The latest epoch that the log has named at each place, which may be on a line of its own. NaN if none ever is."""
    # `epochs: 3` on a line of its own is a setting.
    columns = [column for column in fields.get("epoch", []) if len(column) > 1 or not column.name.endswith("s")]
    if not columns:
        return np.full(len(places), np.nan)
    epochs = joined(columns)
    # A line such as `epoch 1 done` follows the rows of its epoch.
    on_its_own = epochs.places[0] not in places
    values = np.concatenate([epochs.values[:1] - on_its_own, epochs.values])
    return values[np.searchsorted(epochs.places, places, side="right")]


def _steps_from_headings(fields: FieldColumns, points: Column) -> Column | None:
    """OLMo prints `[step=10/200]` above the lines of that step. None unless each point has a heading of its own."""
    if "step" not in fields:
        return None
    headings = joined(fields["step"])
    above = np.searchsorted(headings.places, points.places, side="right")
    if len(points) < 2 or (np.diff(above, prepend=0) == 0).any():
        return None
    places = np.unique(np.concatenate([column.places for columns in fields.values() for column in columns]))
    places = places[places >= headings.places[0]]
    values = headings.values[np.searchsorted(headings.places, places, side="right") - 1]
    return replace(headings, places=places, values=values).where(np.abs(values) < _LARGEST_STEP)


def _epochs_from_headings(fields: FieldColumns, points: Column) -> Column | None:
    """Keras prints `Epoch 3/10` above the line with the loss."""
    if not any(column.places[0] < points.places[0] for column in fields.get("epoch", [])):
        return None
    epochs = epochs_at(fields, points.places)
    return Column("epoch", Meaning("epoch"), points.places, epochs) if np.isfinite(epochs).all() else None


def _through_epochs(axis: StepAxis, fields: FieldColumns, points: Column) -> StepAxis:
    """Counts on where the log's own step starts again in every epoch."""
    places = points.places[np.isfinite(axis.steps.at(points.places))]
    steps, epochs = axis.steps.at(places), epochs_at(fields, places)
    at_new_epoch = np.diff(steps)[np.diff(epochs) >= 1]
    if not len(at_new_epoch) or (at_new_epoch > 0).any() or not (at_new_epoch.any() or np.ptp(steps) == 0):
        return axis
    length, assumptions = axis.total_steps or 0, axis.assumptions
    # Beside a step that starts again, the total is that of an epoch, unless the log stops far short of it.
    if not steps.max() <= length < 1.5 * (steps.max() + np.diff(steps).max()):
        length = int(steps.max()) + bool(steps.min() == 0)
        assumptions += (f"The step starts again in each epoch, and an epoch is read as {length:,} steps.",)
    done = np.floor(epochs_at(fields, axis.steps.places)) - np.floor(np.nanmin(epochs))
    through = replace(axis.steps, values=axis.steps.values + done.clip(min=0) * length)
    return replace(axis, steps=through.where(np.isfinite(done)), total_steps=None, assumptions=assumptions)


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
    """Marks the rows whose steps a later launch went through again, whether or not it logged those very steps."""
    distinct, position = np.unique(steps, return_inverse=True)
    covered, stale = np.zeros(len(distinct), bool), np.zeros(len(steps), bool)
    bounds = [0, *restarts, len(steps)]
    for first, end in zip(bounds[-2::-1], bounds[:0:-1], strict=True):
        mine = position[first:end]
        stale[first:end] = covered[mine]
        covered[mine.min() : mine.max() + 1] = True
    return stale
