"""Keeps the figures that no field has taken, under the names that the log gave them."""

from collections.abc import Iterator, Mapping

import numpy as np

from onward.report.parse.columns import Column
from onward.report.parse.field_choices import fills_gaps_with_nan
from onward.report.parse.names import MEMORY_FIELDS, OTHER, ROUTINE, UNREADABLE, plain
from onward.report.parse.run_log import Curve, own_key
from onward.report.parse.steps import FieldColumns, StepAxis, merged

FIELDS = frozenset({OTHER.field, ROUTINE.field, UNREADABLE.field})
LAYOUT_FIELDS = frozenset({"step", "total_steps", "counter", "counter_total", "run", "split"})
# A second figure of these kinds is understood, and adds nothing to the first.
_UNDERSTOOD = frozenset({ROUTINE.field, "epoch", "epoch_loss", "timestamp", *MEMORY_FIELDS})


def left_over(candidates: FieldColumns, chosen: Mapping[str, Column], axis: StepAxis) -> Iterator[Column]:
    taken = {(column.meaning.field, column.stem) for column in chosen.values()}
    for field, columns in candidates.items():
        for column in columns:
            if field not in LAYOUT_FIELDS and (field, column.stem) not in taken and column.name != axis.guessed:
                yield column


def as_logged(
    columns: Iterator[Column], axis: StepAxis, points: Column, format: str
) -> tuple[dict[str, Curve], tuple[str, ...]]:
    """The curves, and the keys of the figures that are not understood."""
    curves: dict[str, Curve] = {}
    unchecked: dict[str, None] = {}
    for column in columns:
        # What stands before the first point and has no step is a setting.
        column = column.where(np.isfinite(axis.steps.at(column.places)) | (column.places >= points.places[0]))
        if format == "table" and fills_gaps_with_nan(column):
            column = column.where(np.isfinite(column.values))
        if not len(column):
            continue
        key, steps = own_key(column.name), axis.of(column, points)
        if column.meaning.field not in _UNDERSTOOD:
            unchecked[key] = None
        if column.meaning != UNREADABLE:
            curves[key] = merged(steps, column.values)
        # The best loss so far starts as infinity.
        wrong = np.isnan(column.values) if "best" in plain(column.name) else ~np.isfinite(column.values)
        if wrong.any():
            curves[f"non_finite/{column.name}"] = merged(steps[wrong], column.values[wrong])
    return curves, tuple(unchecked)
