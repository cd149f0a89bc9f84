"""Sets a trace beside the plan's prediction and the memory of the whole process."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from onward.console import format_bytes
from onward.engine.environment import describe_environment, peak_resident_bytes
from onward.memory.output import NAMES, file_of_rank
from onward.memory.trace import MemoryTrace, in_words
from onward.memory.tracer import MemoryTracer, trace_of
from onward.report.html.parts import BarChart, Facts, Section, Sentences, Table
from onward.train.job import Job

_MOST_RANKS = 8


@dataclass(frozen=True)
class Profile:
    """One rank's figures, in bytes."""

    rank: int
    steps: int
    peak_bytes: int
    peak_at: str
    breakdown: dict[str, int]
    predicted_peak_bytes: int
    predicted_breakdown: dict[str, int]
    resident_peak_bytes: int
    reserved_peak_bytes: int | None  # on a GPU
    settings: dict[str, str | int | bool]
    notes: list[str]
    files: list[str]

    @property
    def totals(self) -> dict[str, int]:
        reserved = {"Reserved on the GPU": self.reserved_peak_bytes} if self.reserved_peak_bytes else {}
        return {
            "Live tensors": self.peak_bytes,
            "Predicted, with the runtime": self.predicted_peak_bytes,
            **reserved,
            "Resident": self.resident_peak_bytes,
        }

    def kinds(self) -> Table:
        """The tracer takes the loss's tensors for activations, so the plan's two figures are added."""
        predicted = dict(self.predicted_breakdown)
        predicted["activations"] = predicted.get("activations", 0) + predicted.pop("loss", 0)
        rows = [
            [kind, *(format_bytes(sizes[kind]) if kind in sizes else "" for sizes in (self.breakdown, predicted))]
            for kind in self.breakdown | predicted
            if self.breakdown.get(kind) or predicted.get(kind)
        ]
        return Table(["Kind", "At the peak", "Predicted"], rows)


def summarise(job: Job, tracer: MemoryTracer, folder: Path, *, may_compile: bool) -> tuple[MemoryTrace, Profile]:
    resident = peak_resident_bytes()  # before the trace is put together, which takes memory too
    trace, choices, world = trace_of(tracer), job.plan.choices, job.trainer.loop.world
    notes = [
        "The prediction is for the longest example and the fullest micro-batch, which these steps may not have met.",
        "Resident memory is the peak of the whole process since it began: libraries, loading and the trace included.",
    ]
    if may_compile:
        notes.append("These steps ran uncompiled, since the tracer cannot see into compiled code.")
    return trace, Profile(
        rank=world.rank,
        steps=tracer.step,
        peak_bytes=trace.peak_bytes,
        peak_at=in_words(trace.peak_place),
        breakdown=trace.peak_by_kind,
        predicted_peak_bytes=sum(job.plan.predicted.values()),
        predicted_breakdown=dict(job.plan.predicted),
        resident_peak_bytes=resident,
        reserved_peak_bytes=_reserved_peak(job),
        settings={
            "precision": choices.precision,
            "parallel": choices.parallel,
            "gradient_method": job.inputs.settings.gradient_method,
            "fast_path": choices.fast_path,
            "micro_batch_tokens": choices.micro_batch_tokens,
            "recomputed_blocks": choices.recomputed_blocks,
            "processor": describe_environment(choices.torch_device, world.size)["processor"],
        },
        notes=notes,
        files=[str(file_of_rank(folder, name, world.rank)) for name in NAMES],
    )


def _reserved_peak(job: Job) -> int | None:
    device = job.plan.choices.torch_device
    return torch.cuda.max_memory_reserved(device) if device.type == "cuda" else None


def beside_the_plan(profile: Profile, of_all_ranks: Sequence[Profile]) -> list[Section]:
    bars = [BarChart("Peak memory", "", profile.totals, format_bytes)]
    if len(of_all_ranks) > 1:
        peaks = {f"Rank {other.rank}": other.peak_bytes for other in of_all_ranks}
        peaks = dict(sorted(peaks.items(), key=lambda item: -item[1])[:_MOST_RANKS])
        bars.append(BarChart("The ranks with the most live tensors", "", peaks, format_bytes))
    settings = {
        key: str(value).lower() if isinstance(value, bool) else str(value) for key, value in profile.settings.items()
    }
    return [Section("Beside the prediction", [*bars, profile.kinds(), Sentences(profile.notes), Facts(settings)])]
