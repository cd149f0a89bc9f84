"""A logged figure that knows how it adds up over micro-batches, ranks and steps."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple


class Mean(NamedTuple):
    """A sum with its own count. Either may be a number, or a tensor that is still on the device."""

    total: Any
    count: Any


class Extreme(NamedTuple):
    value: Any
    kind: Literal["max", "min"]


Metric = Mean | Extreme
StoredMetric = list[Any]  # as it is stored: a sum and its count, or a value and "max" or "min"


def of_source(name: str, figure: Literal["tokens", "loss"]) -> str:
    """The key for one source of a mix. Its tokens are a total over the run."""
    return f"source/{name}/{figure}"


def is_source_total(key: str) -> bool:
    return key.startswith("source/") and key.endswith("/tokens")


def combined(metrics: Sequence[Metric]) -> Metric:
    first = metrics[0]
    if isinstance(first, Extreme):
        return Extreme((max if first.kind == "max" else min)(metric[0] for metric in metrics), first.kind)
    return Mean(sum(metric[0] for metric in metrics), sum(metric[1] for metric in metrics))


def as_numbers(metric: Metric) -> StoredMetric:
    """Waits for the device."""
    if isinstance(metric, Extreme):
        return [float(metric.value), metric.kind]
    return [float(metric.total), float(metric.count)]


def as_metric(stored: StoredMetric) -> Metric:
    return Extreme(*stored) if isinstance(stored[1], str) else Mean(*stored)


def accumulate(partials: dict[str, StoredMetric], key: str, term: StoredMetric) -> None:
    value, count = term
    if key not in partials:
        partials[key] = [value, count]
    elif isinstance(count, str):
        partials[key] = [(max if count == "max" else min)(partials[key][0], value), count]
    else:
        partials[key] = [partials[key][0] + value, partials[key][1] + count]


def value_of(partial: StoredMetric) -> float | None:
    """None for a mean of nothing."""
    value, count = partial
    if isinstance(count, str):
        return float(value)
    return value / count if count else None
