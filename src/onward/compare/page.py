"""A comparison's report.html."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from onward.compare.results import MethodResult
from onward.compare.summary import summary_of, table_of
from onward.report.html.page import write_page
from onward.report.html.parts import BarChart, Facts, Line, LineChart, PagePart, Section, Sentences

Axis = tuple[str, Callable[[MethodResult], NDArray[np.float64]]]

_STEPS: Axis = ("step", lambda result: result.mean("step"))
_SECONDS: Axis = ("seconds of training", lambda result: result.mean("elapsed_train_s"))
_GIGAFLOPS: Axis = ("GFLOPs", lambda result: result.spent_flops() / 1e9)

_METHODOLOGY = (
    "Every method starts from the same weights and sees the same batches, in a process of its own.",
    "Time leaves out evaluation, saving and measuring.",
    "At each evaluation the last step is repeated under a tracer, and undone. That gives the FLOPs of its matrix "
    "products and attention. Memory is the peak of live tensors, weights included, in that step and in the largest "
    "micro-batch since the evaluation before.",
    "The cosine compares an estimate with backprop's gradient on the same batch and dropout masks. For n directions "
    "among d trained parameters, expect about the square root of n / d.",
)
_SEEDS = "With several seeds, the table gives mean and standard deviation, and the curves are means."


def write_comparison(results: Sequence[MethodResult], sentences: Sequence[str], to: Path) -> None:
    summaries = list(map(summary_of, results))
    several = any(len(result.rows) > 1 for result in results)
    accuracy = "per cent of targets"
    axes = {"steps": _STEPS, "time": _SECONDS, "FLOPs": _GIGAFLOPS}
    accuracies: list[PagePart] = [
        _chart(f"Accuracy against {name}", accuracy, results, "val_accuracy", axis, 100) for name, axis in axes.items()
    ]
    accuracies += [_range_over_seeds(results, accuracy)] if several else []
    losses = [
        _chart(title, "loss", results, column, _STEPS)
        for title, column in (("Validation loss", "val_loss"), ("Training loss", "train_loss"))
    ]
    costs = [
        BarChart("Peak memory", "MiB of live tensors", {one.method: one.peak_memory_mb for one in summaries}),
        BarChart("Arithmetic", "GFLOPs a step", {one.method: one.step_flops / 1e9 for one in summaries}),
    ]
    cosines = _chart("Cosine between the estimate and the true gradient", "", results, "cosine", _STEPS)
    sections = [
        Section("Results", [Sentences(sentences), table_of(summaries)]),
        Section("Accuracy", accuracies),
        Section("Loss", losses),
        Section("Memory and arithmetic", costs),
        Section("Quality of the estimates", [cosines] if cosines.lines else []),
        Section(
            "How it was measured", [_facts(results[0]), Sentences([*_METHODOLOGY, *([_SEEDS] if several else [])])]
        ),
    ]
    write_page("Gradient methods compared", [section for section in sections if section.parts], to)


def _chart(
    title: str, unit: str, results: Sequence[MethodResult], column: str, axis: Axis, scale: float = 1
) -> LineChart:
    """Every second line is dashed, since bp and bp_checkpoint lie on each other, as do fmad and zo."""
    label, across = axis
    lines = [
        Line(result.label, across(result), result.mean(column) * scale, colour, dashed=colour % 2 == 1)
        for colour, result in enumerate(results)
        if np.isfinite(result.mean(column)).any()
    ]
    return LineChart(title, label, unit, lines, from_zero=column == "cosine", allow_log=unit == "loss")


def _range_over_seeds(results: Sequence[MethodResult], unit: str) -> LineChart:
    lines = [
        Line(f"{result.label}, {end}", result.mean("step"), 100 * pick(result.each("val_accuracy"), 0), colour, dashed)
        for colour, result in enumerate(results)
        for end, pick, dashed in (("highest", np.max, False), ("lowest", np.min, True))
    ]
    return LineChart("Accuracy, range over the seeds", "step", unit, lines)


def _facts(result: MethodResult) -> Facts:
    settings, rounding = result.settings, result.rounding
    facts = {
        "Model": settings["model"],
        "Data": ", ".join(entry["path"] for entry in settings["data"]),
        "Trained": f"LoRA of rank {settings['lora_rank']}" if settings["lora_rank"] else "all parameters",
        "Optimizer": settings["optimizer"],
        "Batch size": f"{settings['batch_size']} examples"
        if settings["batch_size"]
        else f"{settings['batch_tokens']} tokens",
        "Micro-batch": f"at most {rounding['micro_batch_tokens']:,} tokens",
        "Directions": str(settings["directions"]),
        "Device": f"{rounding['device']}, {rounding['precision']}",
        "Seeds": ", ".join(map(str, result.rows)),
    }
    return Facts(facts)
