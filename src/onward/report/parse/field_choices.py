"""Decides which of a log's columns, and which of their rows, stand for each field."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from onward.report.parse.columns import Column, joined
from onward.report.parse.names import EVALUATED, EVALUATION_WORDS, OTHER, TIME_FIELDS, Meaning

_ONLY_FINITE = {*TIME_FIELDS, "total_steps", "counter_total", "tokens", "examples", "devices"}


def with_evaluation_rows_apart(columns: list[Column], labels: list[str]) -> list[Column]:
    """Some logs have one `loss`, and a column that says whether the row is of training."""
    split = next((column for column in columns if column.meaning.field == "split"), None)
    codes = [code for code, label in enumerate(labels) if label.lower() in EVALUATION_WORDS]
    if split is None or not codes:
        return columns
    result = []
    for column in columns:
        if field := (EVALUATED | {OTHER.field: OTHER.field}).get(column.meaning.field):
            evaluated = np.isin(split.at(column.places), codes)
            meaning = replace(column.meaning, field=field)
            result.append(replace(column.where(evaluated), name=f"eval_{column.name}", meaning=meaning))
            column = column.where(~evaluated)
        result.append(column)
    return result


def by_field(columns: list[Column]) -> dict[str, list[Column]]:
    found = defaultdict(list)
    for column in _with_summaries_apart(columns):
        field = column.meaning.field
        if field in _ONLY_FINITE or (field.startswith("eval_") and fills_gaps_with_nan(column)):
            column = column.where(np.isfinite(column.values))
        if _is_no_share(column):
            column = replace(column, meaning=OTHER)
        if len(column):
            found[column.meaning.field].append(column)
    return found


def _is_no_share(column: Column) -> bool:
    """`Accuracy: 9800/10000` gives a count of right answers."""
    return column.meaning.field.endswith("accuracy") and bool((column.values > 100).any())


def _with_summaries_apart(columns: list[Column]) -> list[Column]:
    """Trainer closes with `train_runtime` and a mean `train_loss`. Some versions put the runtime in every entry too."""
    runtime = next((column for column in columns if column.meaning.field == "closing_seconds"), None)
    if runtime is None:
        return columns
    kept, closing, at_points = [], np.zeros(len(runtime), bool), False
    for column in columns:
        if column.name.endswith("train_loss"):
            closing |= np.isin(runtime.places, column.places)
            column = column.where(~np.isin(column.places, runtime.places))
        elif column.meaning.field == "loss":
            at_points |= bool(np.isin(runtime.places, column.places).any())
        if column is not runtime:
            kept.append(column)
    if not at_points and (~closing).sum() <= 1:
        return [*kept, runtime]
    return [*kept, runtime.where(closing), replace(runtime, meaning=Meaning("seconds", scale=1))]


def fills_gaps_with_nan(column: Column) -> bool:
    """Some writers put NaN in every row that has no evaluation."""
    gaps = np.isnan(column.values)
    return bool(gaps.sum() * 2 >= len(gaps) and (gaps[:-1] & ~gaps[1:]).sum() >= 2)


def best(columns: list[Column]) -> Column:
    """The best name, unless it is only a stray mention beside a name that is used throughout."""
    by_name = defaultdict(list)
    for column in columns:
        by_name[column.stem].append(column)
    # A printed count goes from 900K to 1.2M, which makes two columns of one name.
    whole = [joined(alike) if len(alike) > 1 else alike[0] for alike in by_name.values()]
    most = max(map(len, whole))
    return min(
        (column for column in whole if 4 * (len(column) - 1) >= most - 1), key=lambda column: column.meaning.rank
    )


def settle_on_a_loss(fields: dict[str, Column]) -> list[str]:
    by_epoch, other = fields.pop("epoch_loss", None), fields.pop("other_loss", None)
    if "loss" in fields and "accuracy" in fields and np.array_equal(fields["loss"].values, fields["accuracy"].values):
        del fields["accuracy"]  # llm.c's `acc` is the accumulated loss
    if "loss" in fields or not (stand_in := by_epoch or other):
        return []
    fields["loss"] = stand_in
    return [] if by_epoch else [f"No name is the usual one for the training loss, so {stand_in.name!r} is taken."]
