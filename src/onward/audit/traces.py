"""Reads what the recorders wrote, and finds where two runs first differ."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open

from onward.audit.recorder import trace_file, weights_file
from onward.audit.untracked import GENERATOR, VALUE
from onward.checkpoint.safetensors_io import TensorReader

TraceLine = dict[str, Any]
TracePosition = tuple[int, int]  # steps done, and micro-batches of the next


@dataclass(frozen=True)
class AuditTrace:
    """One launch of a job. A line holds all ranks' checksums, the other ranks' under names that say so."""

    folder: Path
    start: TraceLine
    lines: dict[TracePosition, TraceLine]

    @classmethod
    def read(cls, folder: Path) -> "AuditTrace | None":
        lines = _lines(folder, 0)
        for rank in range(1, lines[0]["ranks"] if lines else 0):
            for line, theirs in zip(lines, _lines(folder, rank), strict=False):
                for key in {"weights", "state", "untracked"} & set(theirs):
                    line[key] |= {f"{name} (rank {rank})": value for name, value in theirs[key].items()}
                for key in {"indices", "batch"} & set(theirs):
                    line[key] = [line[key], theirs[key]]
        return cls(folder, lines[0], {place_of(line): line for line in lines[1:]}) if lines else None

    @property
    def last(self) -> TraceLine:
        return next(reversed(self.lines.values()), self.start)

    @property
    def steps(self) -> dict[int, TraceLine]:
        return {step: line for (step, micro_batches), line in self.lines.items() if not micro_batches}

    @property
    def reached_end(self) -> bool:
        return all(weights_file(self.folder, rank).is_file() for rank in range(self.start["ranks"]))

    def untracked_state(self) -> set[str]:
        """The untracked modules, optimizers and the like that change in training."""
        lines = [self.start, *self.steps.values()]
        return {
            name
            for name, seen in self.last["untracked"].items()
            if seen[0] not in (GENERATOR, VALUE) and any(line["untracked"].get(name, seen) != seen for line in lines)
        }


def place_of(line: TraceLine) -> TracePosition:
    return line["step"], line["passes"]


def _lines(folder: Path, rank: int) -> list[TraceLine]:
    path = trace_file(folder, rank)
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.is_file() else []


def differing(first: TraceLine, second: TraceLine, key: str) -> list[str]:
    return [name for name in {**first[key], **second[key]} if first[key].get(name) != second[key].get(name)]


def unsteady_names(first: AuditTrace, second: AuditTrace) -> set[str]:
    """What differs even between two uninterrupted runs, such as a timer."""
    pairs = [(first.start, second.start), *_same_steps(first, second)]
    return {name for pair in pairs for key in ("state", "untracked") for name in differing(*pair, key)}


def _same_steps(expected: AuditTrace, actual: AuditTrace) -> Iterator[tuple[TraceLine, TraceLine]]:
    steps = expected.steps
    return ((steps[step], line) for step, line in actual.steps.items() if step in steps)


@dataclass(frozen=True)
class Case:
    """One run against the uninterrupted one."""

    seed: int
    scenario: str
    first_divergent_step: int | None
    first_tensor: str | None
    max_param_error: float
    next_batch_match: bool
    lr_error: float
    cause: str | None = None

    @property
    def exact(self) -> bool:
        return self.first_divergent_step is None

    def __str__(self) -> str:
        return (
            f"seed={self.seed} scenario={self.scenario} exact={str(self.exact).lower()} "
            f"first_divergent_step={self.first_divergent_step} max_param_error={self.max_param_error:.9e} "
            f"next_batch_match={str(self.next_batch_match).lower()} lr_error={self.lr_error:.9e}"
        )


def compare(scenario: str, expected: AuditTrace, actual: AuditTrace, unsteady: Collection[str] = ()) -> Case:
    step, tensor = next(_divergences(expected, actual, unsteady), (None, None))
    next_batch_match = first_batch_matches(expected, actual)
    rates = zip(expected.last["rates"], actual.last["rates"], strict=False)
    lr_error = max((abs(first - second) for first, second in rates), default=0.0)
    error = _largest_difference(expected, actual)
    return Case(expected.start["seed"], scenario, step, tensor, error, next_batch_match, lr_error)


def _divergences(expected: AuditTrace, actual: AuditTrace, unsteady: Collection[str]) -> Iterator[tuple[int, str]]:
    """Differences in weights come first. Other state counts where the audit ends before it has affected them."""
    watched = expected.untracked_state()
    for key in ("weights", "state", "untracked"):
        for first, second in _same_steps(expected, actual):
            for name in differing(first, second, key):
                if name not in unsteady and (key != "untracked" or (name in watched and name in second[key])):
                    yield first["step"], name
    if actual.last["step"] != expected.last["step"]:
        yield min(actual.last["step"], expected.last["step"]) + 1, "the number of steps"


def _largest_difference(expected: AuditTrace, actual: AuditTrace) -> float:
    largest, readers = 0.0, (TensorReader(expected.folder), TensorReader(actual.folder))
    for rank in range(expected.start["ranks"]):
        paths = [weights_file(trace.folder, rank) for trace in (expected, actual)]
        for name in set.intersection(*(set(safe_open(path, "pt").keys()) for path in paths)):
            first, second = (reader.read(paths[0].name, name) for reader in readers)
            if first.numel() and first.shape == second.shape:
                # Equal infinities, and NaN on both sides, count as equal.
                same = (first == second) | (first.isnan() & second.isnan())
                gap = (first - second).abs().masked_fill(same, 0).double().nan_to_num(float("inf"), float("inf"))
                largest = max(largest, float(gap.max()))
    return largest


def first_batch_matches(expected: AuditTrace, actual: AuditTrace) -> bool:
    place, line = next(iter(actual.lines.items()))
    return all(expected.lines.get(place, {}).get(key) == line[key] for key in ("indices", "batch"))
