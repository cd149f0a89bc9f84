"""A comparison in one table and a few sentences."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from onward.compare.results import MethodResult
from onward.report.html.parts import Table
from onward.report.wording import figure
from onward.settings.compatibility import FORWARD_ONLY


@dataclass(frozen=True)
class Spread:
    """Over the seeds."""

    mean: float
    std: float | None

    @classmethod
    def of(cls, values: NDArray[np.float64]) -> Self:
        return cls(float(values.mean()), float(values.std(ddof=1)) if len(values) > 1 else None)

    def written(self, write: Callable[[float], str]) -> str:
        if not math.isfinite(self.mean):
            return "not finite"
        return write(self.mean) + ("" if self.std is None else f" \N{PLUS-MINUS SIGN} {write(self.std)}")


@dataclass(frozen=True)
class MethodSummary:
    """A method at its last evaluation."""

    method: str
    learning_rate: float
    seeds: list[int]
    step: int
    val_loss: Spread
    val_accuracy: Spread
    elapsed_train_s: Spread
    peak_memory_mb: float  # the most of any row
    step_flops: float  # the mean
    cosine: float | None  # the mean; None where it was not measured


def summary_of(result: MethodResult) -> MethodSummary:
    cosines = result.each("cosine")[np.isfinite(result.each("cosine"))]
    is_exact = result.settings["gradient_method"] not in FORWARD_ONLY
    last = {column: Spread.of(result.each(column)[:, -1]) for column in ("val_loss", "val_accuracy", "elapsed_train_s")}
    return MethodSummary(
        method=result.label,
        learning_rate=result.settings["learning_rate"],
        seeds=list(result.rows),
        step=int(result.mean("step")[-1]),
        peak_memory_mb=float(result.each("peak_memory_mb")[:, 1:].max()),
        step_flops=float(result.spent_flops()[-1] / result.mean("step")[-1]),
        cosine=1.0 if is_exact else float(cosines.mean()) if len(cosines) else None,
        **last,
    )


def table_of(summaries: Sequence[MethodSummary]) -> Table:
    header = [
        "method",
        "learning rate",
        "steps",
        "val loss",
        "accuracy %",
        "seconds",
        "peak MiB",
        "GFLOPs/step",
        "cosine",
    ]
    rows = [
        [
            summary.method,
            f"{summary.learning_rate:g}",
            f"{summary.step:,}",
            summary.val_loss.written("{:.4f}".format),
            summary.val_accuracy.written(lambda share: f"{100 * share:.1f}"),
            summary.elapsed_train_s.written("{:,.1f}".format),
            figure(summary.peak_memory_mb),
            figure(summary.step_flops / 1e9),
            "not measured" if summary.cosine is None else f"{summary.cosine:.2g}",
        ]
        for summary in summaries
    ]
    return Table(header, rows)


def sentences_of(results: Sequence[MethodResult], failures: Mapping[str, str]) -> list[str]:
    failed = [f"{name} failed: {cause}" for name, cause in failures.items()]
    return [*failed, *_findings(results), *_agreements(results)] if results else failed


def _findings(results: Sequence[MethodResult]) -> Iterator[str]:
    summaries = list(map(summary_of, results))
    if early := [result.label for result in results if result.mean("step")[-1] < result.total_steps]:
        yield f"These methods have not reached the last step, {results[0].total_steps:,}: {', '.join(early)}."
    if finite := [summary for summary in summaries if math.isfinite(summary.val_loss.mean)]:
        lowest = min(summary.val_loss.mean for summary in finite)
        best = [summary for summary in finite if summary.val_loss.mean == lowest]
        yield (
            f"{' and '.join(summary.method for summary in best)} reached the lowest validation loss, {lowest:.4f}, "
            f"from {results[summaries.index(best[0])].mean('val_loss')[0]:.4f} at the start, "
            f"in {' and '.join(figure(summary.peak_memory_mb) for summary in best)} MiB."
        )
    if len(summaries) > 1:
        lean = min(summaries, key=lambda summary: (summary.peak_memory_mb, summary.val_loss.mean))
        heavy = max(summaries, key=lambda summary: summary.peak_memory_mb)
        yield (
            f"{lean.method} needed the least memory, {figure(lean.peak_memory_mb)} MiB against "
            f"{figure(heavy.peak_memory_mb)} for {heavy.method}. Its validation loss ended at {lean.val_loss.mean:.4f}."
        )
        quick = min(summaries, key=lambda summary: summary.elapsed_train_s.mean / summary.step)
        yield f"{quick.method} took the least time, {figure(quick.elapsed_train_s.mean / quick.step)} seconds a step."
    if stuck := [result.label for result in results if not result.mean("val_loss")[-1] < result.mean("val_loss")[0]]:
        yield f"The validation loss did not fall under {', '.join(stuck)}."


def _agreements(results: Sequence[MethodResult]) -> Iterator[str]:
    """fmad and zo estimate the same derivative, so at one learning rate they differ only by rounding and zo_epsilon."""
    by_kind = {(result.settings["gradient_method"], result.settings["learning_rate"]): result for result in results}
    for (method, rate), fmad in by_kind.items():
        if method == "fmad" and (zo := by_kind.get(("zo", rate))) and list(zo.rows) == list(fmad.rows):
            rows = zip(fmad.each("val_loss").T, zo.each("val_loss").T, strict=False)
            gaps = [np.abs(one - other).max() for one, other in rows]
            yield f"The validation losses of {fmad.label} and {zo.label} differ by at most {np.max(gaps):.2g}."
