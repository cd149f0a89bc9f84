"""A comparison's figures, read from its runs' logs."""

import csv
import io
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onward import atomic_io
from onward.checkpoint.run_record import read_record
from onward.compare.trials import Trial
from onward.ledger import Ledger
from onward.logs.writers import read_log_history

METRICS = "metrics.csv"
COLUMNS = ("train_loss", "val_loss", "val_accuracy", "elapsed_train_s", "peak_memory_mb", "step_flops", "grad_norm")
# The measurements, as a run's evaluation entries name them.
SECONDS, MEBIBYTES, GIGAFLOPS, COSINE = "eval_train_seconds", "eval_peak_mib", "eval_step_gflops", "eval_cosine"

ResultRow = dict[str, float]  # `step`, COLUMNS and `cosine`; NaN where there is no figure


@dataclass(frozen=True)
class MethodResult:
    """One method's runs, as far as all its seeds have come."""

    label: str
    settings: Mapping[str, Any]  # resolved, of the first seed
    rounding: Mapping[str, Any]
    total_steps: int
    rows: Mapping[int, Sequence[ResultRow]]  # by seed

    def each(self, column: str) -> NDArray[np.float64]:
        """[seed, row]"""
        count = min(map(len, self.rows.values()))
        return np.array([[row[column] for row in rows[:count]] for rows in self.rows.values()], dtype=np.float64)

    def mean(self, column: str) -> NDArray[np.float64]:
        return np.asarray(self.each(column).mean(axis=0))

    def spent_flops(self) -> NDArray[np.float64]:
        """Up to each row, with a measured step standing for those since the row before."""
        return np.append(0, (np.diff(self.mean("step")) * self.mean("step_flops")[1:]).cumsum())


def read_results(trials: Sequence[Trial]) -> list[MethodResult]:
    """Of the methods that have been evaluated after a step."""
    results = []
    for label in dict.fromkeys(trial.label for trial in trials):
        own = [(trial, list(_rows(trial.folder))) for trial in trials if trial.label == label]
        own = [(trial, rows) for trial, rows in own if len(rows) > 1]
        if own and (record := read_record(own[0][0].folder)):
            by_seed = {trial.settings.seed: rows for trial, rows in own}
            results.append(
                MethodResult(label, record.settings, record.plan["rounding"], record.total_steps or 0, by_seed)
            )
    return results


def _rows(folder: Path) -> Iterator[ResultRow]:
    summed = targets = seen = 0.0
    norm = math.nan
    for logged in read_log_history(folder):
        entry = {key: math.nan if value is None else value for key, value in logged.items()}
        if "eval_loss" not in entry and "supervised_tokens" not in entry:  # a callback's own figures
            continue
        if "eval_loss" not in entry:
            count, seen = entry["supervised_tokens"] - seen, entry["supervised_tokens"]
            summed, targets, norm = summed + entry["loss"] * count, targets + count, entry.get("grad_norm", math.nan)
            continue
        yield {
            "step": entry["step"],
            "train_loss": summed / targets if targets else math.nan,
            "val_loss": entry["eval_loss"],
            "val_accuracy": entry.get("eval_mean_token_accuracy", entry.get("eval_accuracy", math.nan)),
            "elapsed_train_s": entry.get(SECONDS, 0.0),
            "peak_memory_mb": entry.get(MEBIBYTES, math.nan),
            "step_flops": entry.get(GIGAFLOPS, math.nan) * 1e9,
            "grad_norm": norm,
            "cosine": entry.get(COSINE, math.nan),
        }
        summed = targets = 0.0


def write_metrics(results: Sequence[MethodResult], folder: Path) -> None:
    """`metrics.csv` holds the mean over the seeds. With several, each also has a file of its own."""
    seeds = list(dict.fromkeys(seed for result in results for seed in result.rows))
    tables = {METRICS: {result.label: _mean_rows(result) for result in results}}
    for seed in seeds if len(seeds) > 1 else ():
        tables[f"metrics_seed{seed}.csv"] = {
            result.label: list(result.rows[seed]) for result in results if seed in result.rows
        }
    with atomic_io.writing(folder):
        ledger = Ledger(folder)
        ledger.claim(*tables)
        for name, table in tables.items():
            atomic_io.replace_file(folder / name, _as_csv(table))
        ledger.remove(*(name for name in ledger.names() if name.startswith("metrics_seed") and name not in tables))


def _mean_rows(result: MethodResult) -> list[ResultRow]:
    columns = ("step", *COLUMNS)
    return [dict(zip(columns, values, strict=True)) for values in zip(*map(result.mean, columns), strict=True)]


def _as_csv(table: Mapping[str, Sequence[ResultRow]]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["method", "step", *COLUMNS])
    for label, rows in table.items():
        for row in rows:
            writer.writerow([label, int(row["step"]), *(_cell(row, column) for column in COLUMNS)])
    return text.getvalue().encode()


def _cell(row: ResultRow, column: str) -> str:
    value = float(row[column])
    if row["step"] == 0 and math.isnan(value) and column != "val_loss":
        return ""  # no step has been taken
    return str(round(value)) if column == "step_flops" else repr(value)
