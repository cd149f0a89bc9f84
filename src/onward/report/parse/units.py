"""Brings times to seconds of training, memory to bytes and accuracy to a fraction, and says what it had to infer."""

import re
from dataclasses import replace

import numpy as np

from onward.report.parse.columns import Column
from onward.report.parse.names import MEMORY_FIELDS
from onward.report.parse.run_log import Floats, Indices

_YEAR_2001 = 1e9
_A_MEAN_TIME = re.compile("per|iteration-time|end_to_end")  # Megatron's and torchtitan's, over all steps since the last


def to_common_units(fields: dict[str, Column], last_step: float) -> list[str]:
    """Rewrites `fields`, and returns the assumptions."""
    assumptions = []
    inferred = {key: _inferred_unit(key, fields, last_step) for key in fields if fields[key].meaning.scale is None}
    for key, column in fields.items():
        scale = column.meaning.scale
        if unit := inferred.get(key):
            scale = unit[0]
            # Device time is in the unit of the wall time, and one remark covers both.
            if key != "device_seconds" or "seconds" not in inferred:
                assumptions.append(f"{column.name!r} has no unit, and is read as {unit[1]}.")
        if scale not in (None, 1):
            fields[key] = replace(column, values=column.values * scale)
    return assumptions


def is_running_total(values: Floats) -> bool:
    moves = np.diff(values)
    return len(values) < 3 or bool(values.max() > values[0] and (moves < 0).mean() <= 0.2)


def sort_out_times(fields: dict[str, Column]) -> None:
    """`time` may be the date, the time so far, or the time of one step."""
    if (column := fields.get("seconds")) is None:
        return
    if np.median(column.values) > _YEAR_2001 and column.meaning.scale in (None, 1):
        fields.setdefault("timestamp", fields.pop("seconds"))
    elif column.meaning.rank >= 1 and (column.name.startswith("time (ms)") or not is_running_total(column.values)):
        fields.setdefault("step_seconds", fields.pop("seconds"))


def _inferred_unit(key: str, fields: dict[str, Column], last_step: float) -> tuple[float, str] | None:
    values = fields[key].values
    largest = values[np.isfinite(values)].max(initial=0)
    if key in ("seconds", "device_seconds"):
        return _seconds_or_hours(fields, last_step)
    if key == "step_seconds":
        return 1, "seconds"
    if key == "timestamp" and largest > 1000 * _YEAR_2001:
        return 1e-3, "milliseconds since 1970"
    if key in MEMORY_FIELDS:
        return (2**30, "GiB") if largest < 300 else memory_unit(largest)
    if key.endswith("accuracy") and 1 < largest <= 100:
        return 0.01, "per cent"
    return None


def memory_unit(largest: float) -> tuple[float, str]:
    return (2**20, "MiB") if largest < 2**20 else (1, "bytes")


def _seconds_or_hours(fields: dict[str, Column], last_step: float) -> tuple[float, str]:
    if "seconds" in fields and "tokens" in fields and (time := fields["seconds"].values.max()) > 0:
        steps_a_second, tokens_a_second = last_step / time, fields["tokens"].values.max() / time
        # Small jobs take quick steps and large jobs take in many tokens, but no job does both.
        if steps_a_second > 10 and tokens_a_second > 5e6:
            return (
                3600,
                f"hours: seconds would mean {steps_a_second:,.0f} steps and {tokens_a_second:.2g} tokens a second",
            )
    return 1, "seconds"


def resets(totals: Floats) -> Indices:
    """The rows at which a running total began again."""
    return np.flatnonzero(totals[1:] < totals[:-1] / 2) + 1


def summed_over_resets(totals: Floats) -> Floats:
    carried = np.zeros(len(totals))
    rows = resets(totals)
    carried[rows] = totals[rows - 1]
    return np.asarray(totals + carried.cumsum())


def seconds_from_dates(dates: Column, restart_places: Indices) -> Floats:
    """The time since the first row, without the waits before restarts."""
    gaps = np.diff(dates.values, prepend=dates.values[0])
    rows = np.searchsorted(dates.places, restart_places)
    gaps[rows[rows < len(gaps)]] = 0
    return gaps.cumsum()


def seconds_from_step_times(steps: Floats, times: Column) -> Floats:
    """A logged step stands for those since the one before. Steps that a rank repeats count once."""
    done = np.diff(steps, prepend=steps[0] - 1).clip(min=0)
    if 1 < steps[0] <= done[done > 0][1:3].max(initial=0):
        done[0] = steps[0]  # the log has the run from its start
    unlogged = times.values
    if not _A_MEAN_TIME.search(times.name):
        # nanoGPT's time is of that one step, with any evaluation before it.
        unlogged = np.minimum(times.values, np.append(times.values[1:], times.values[-1]))
    return np.asarray((done * unlogged + (done > 0) * (times.values - unlogged)).cumsum())
