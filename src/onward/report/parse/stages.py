"""Where one file goes on to another run, such as the next stage of a pipeline.

A resume goes back to a checkpoint. Another run goes back to the beginning.
"""

import numpy as np

from onward.report.parse import field_choices
from onward.report.parse.columns import Column, joined
from onward.report.parse.run_log import Curve, Floats
from onward.report.parse.steps import FieldColumns, StepAxis, axis_of, epochs_at, restart_rows

# Several programs may append to such a file, each with its own name for the loss.
_APPENDED_FORMATS = ("printed", "json_lines")


def starts(columns: list[Column], format: str) -> list[int]:
    """The place of the first row of each run after the first."""
    if format == "tensorboard_export":
        return []  # the download is of one run, even where a resume counted its steps afresh
    fields = field_choices.by_field(columns)
    losses = fields.get("loss") or fields.get("epoch_loss") or fields.get("other_loss")
    if not losses:
        return []
    points = joined(losses) if len(losses) > 1 and format in _APPENDED_FORMATS else field_choices.best(losses)
    axis = axis_of(fields, points)
    steps = epochs_at(fields, points.places) if axis.unit == "record" else axis.steps.at(points.places)
    points, steps = points.where(np.isfinite(steps)), steps[np.isfinite(steps)]
    return [_first_row(fields, axis, points, row) for row in _beginnings(steps, points.values)]


def _beginnings(steps: Floats, losses: Floats) -> list[int]:
    falls = np.flatnonzero(np.diff(steps) < 0) + 1
    if not len(falls):
        return []
    # Ranks that overtake each other fall back all through a run, and not only to its start.
    suspects = falls if steps[falls].max() <= 1.5 * _interval(steps) else np.intersect1d(falls, restart_rows(steps))
    rows, first = [], 0
    for row, end in zip(suspects.tolist(), [*suspects.tolist()[1:], len(steps)], strict=False):
        before, after = slice(first, row), slice(row, end)
        old, new = Curve(steps[before], losses[before]), Curve(steps[after], losses[after])
        if _is_at_the_beginning(old, new):
            if not _is_redone(old, new):
                rows.append(row)
            first = row
    return rows


def _interval(steps: Floats) -> float:
    moves = np.diff(steps)
    return float(np.median(moves[moves > 0])) if (moves > 0).any() else 0


def _is_at_the_beginning(old: Curve, new: Curve) -> bool:
    step = new.steps[0]
    # Where step 0 is logged, a resume may begin at the first checkpoint. Its loss is then near the one before.
    if old.steps[0] == 0 and step > 1 and np.isclose(old.values[old.steps == step], new.values[0], 0.1).any():
        return False
    return bool(step <= 1.5 * (_interval(new.steps) or _interval(old.steps[-100:])))


def _is_redone(old: Curve, new: Curve) -> bool:
    """A job that died before its first checkpoint gives the same losses again, and then goes further."""
    _, old_rows, rows = np.intersect1d(old.steps, new.steps, return_indices=True)
    is_the_same = len(rows) > 0 and np.allclose(old.values[old_rows], new.values[rows], 2e-3)
    return bool(is_the_same and new.steps.max() > old.steps.max())


def _first_row(fields: FieldColumns, axis: StepAxis, points: Column, row: int) -> int:
    """A run may print its epoch and an evaluation before its first loss."""
    last, first = points.places[row - 1 : row + 1].tolist()
    between = axis.steps.between(last + 1, first)
    opening = between.places[between.values <= axis.steps.at(points.places[row : row + 1])].tolist()
    for column in (*fields.get("eval_loss", []), *fields.get("epoch", [])):
        # Lines with no step go by the habit of the file's first run.
        latest = column.between(last + 1, first).places[-1:]
        if column.places[0] < points.places[0] and np.isnan(axis.steps.at(latest)).all():
            opening += latest.tolist()
    return int(min([first, *opening]))
