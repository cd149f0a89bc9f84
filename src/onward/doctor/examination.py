"""The doctor's checks, in their order. One that fails does not keep the others from running."""

import csv
import shutil
import statistics
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from onward import console
from onward.checkpoint.manifest import Checkpoint
from onward.checkpoint.run_record import RunRecord, read_record
from onward.console import format_bytes
from onward.doctor import launches, machine
from onward.doctor.check import Check
from onward.doctor.small_job import KILLED_AFTER, STEPS, UNTIMED_STEPS, SmallJob, small_job
from onward.errors import InputError, TemporaryError
from onward.logs.writers import TRAINING_LOG, read_log_history
from onward.planner.device_check import check_on_device
from onward.planner.hardware import Device
from onward.planner.plan import propose
from onward.recipe.inputs import load_inputs
from onward.recipe.runtime_config import RuntimeConfig
from onward.settings.load import load_settings
from onward.variables import with_variables

MEMORY_TOLERANCE = 0.1  # of the prediction


@dataclass(frozen=True)
class _Finished:
    """What is kept of a complete run, whose checkpoints are too large to keep."""

    record: RunRecord
    checksums: dict[str, Any]  # of the last checkpoint's weights, optimizer and other state
    peak_bytes: int
    tokens_per_second: float


def examine(software: dict[str, Any], scratch: Path) -> Iterator[Check]:
    device = machine.best_device()
    job, finished = small_job(device), list[_Finished]()
    with with_variables({"ONWARD_CACHE": str(scratch / "cache"), "HF_HUB_OFFLINE": "1"}):
        settings = job.write(scratch) | {"device": device}
        yield _attempt("device", lambda: machine.check_device(device, software))
        yield _attempt("kernels", lambda: _check_kernels(job, settings, scratch))
        if device == "cuda":
            torch.cuda.empty_cache()  # for the job's own process
        yield _attempt("resume", lambda: _check_resume(settings, scratch, finished))
        if not finished:
            yield from (Check(name, "skipped", "the small job did not finish") for name in ("memory", "speed"))
            return
        yield _check_memory(finished, device)
        yield _attempt("speed", lambda: _check_speed(finished[0], job, device))


def _attempt(name: str, check: Callable[[], Check]) -> Check:
    launches.leave_if_stopped()
    try:
        return check()
    except TemporaryError:
        raise
    except launches.FailedLaunch as failure:
        return Check(name, "fault", str(failure), evidence=failure.last_lines)
    except Exception as error:  # a broken driver or library can raise anything
        cause = str(error).strip().partition("\n")[0]
        return Check(name, "fault", f"it failed with {type(error).__name__}: {cause}", evidence=traceback.format_exc())


def _check_kernels(job: SmallJob, settings: dict[str, Any], scratch: Path) -> Check:
    """The planner's own check, which a job has to pass to take the fast path. A window takes other kernels."""
    windowed = settings | job.write(scratch, "mistral", sliding_window=job.lengths[0])
    findings = {}
    for family, of_family in (("llama", settings), ("mistral", windowed)):
        with console.silenced():
            try:
                inputs = load_inputs(load_settings(None, of_family | {"share_prefixes": True}))
                plan = propose(inputs, 1).plan
                verdict = check_on_device(inputs, plan.choices)
            except InputError as refusal:  # of sharing, whose cause may be that the fast path itself is wrong
                unshared = propose(load_inputs(load_settings(None, of_family)), 1).plan
                return Check("kernels", "fault", f"{family}: {unshared.reasons['fast_path']}. {refusal.cause}", {})
        found = [plan.reasons["fast_path"], *verdict.reasons.values()]
        if plan.choices.device == "cuda" and not plan.choices.compile:
            found.append(f"uncompiled, because {plan.reasons['compile']}")
        findings[family] = "; ".join(found)
        figures = {"precision": plan.choices.precision, "compile": plan.choices.compile, "findings": findings}
        if not plan.choices.fast_path or verdict.choices != plan.choices:
            return Check("kernels", "fault", f"{family}: {findings[family]}", figures)
    return Check("kernels", "ok", f"Llama, and Mistral with a window, sharing prefixes: {findings['llama']}", figures)


def _check_resume(settings: dict[str, Any], scratch: Path, finished: list[_Finished]) -> Check:
    """Adds the runs to `finished` as they end: first the one that was not interrupted."""
    whole, killed = scratch / "whole", scratch / "killed"
    launches.train(settings, whole)
    finished.append(_read_and_remove(whole))
    saved = Checkpoint.at(killed, KILLED_AFTER)
    launches.train(settings | {"save_steps": KILLED_AFTER}, killed, kill_when=lambda: saved.committed)
    launches.train(settings, killed)
    finished.append(resumed := _read_and_remove(killed))

    launch, expected = resumed.record.starts[-1], finished[0].checksums
    differing = [name for name in expected | resumed.checksums if expected.get(name) != resumed.checksums.get(name)]
    figures = {"resumed_from_step": launch.from_step, "steps": STEPS, "identical": not differing}
    story = f"a job was killed, and resumed from step {launch.from_step} of {STEPS}"
    if not 0 < launch.from_step < STEPS:
        return Check("resume", "fault", f"{story}, though it had saved step {KILLED_AFTER}", figures)
    if settings["device"] == "mps" and differing:
        return Check("resume", "ok", f"{story}; its bits differ, as MPS is not deterministic", figures)
    if differing:
        evidence = "\n".join([f"These files differ: {', '.join(differing)}.", *launch.weaker_because])
        return Check("resume", "fault", f"{story}: it ended on other bits than an uninterrupted one", figures, evidence)
    return Check("resume", "ok", f"{story}: it ended on the bits of an uninterrupted one", figures)


def _read_and_remove(run: Path) -> _Finished:
    record, files = read_record(run), Checkpoint.at(run, STEPS).manifest()["files"]
    assert record is not None
    checksums = {name: entry for name, entry in files.items() if name.startswith(("tensors", "state"))}
    peak = max(entry.get("memory/device_reserved (GiB)", 0) for entry in read_log_history(run))
    with (run / TRAINING_LOG).open() as file:
        rows = [(int(row["training_tokens"]), float(row["walltime"])) for row in csv.DictReader(file)]
    speeds = [(after[0] - before[0]) / (after[1] - before[1]) for before, after in pairwise(rows[UNTIMED_STEPS - 1 :])]
    shutil.rmtree(run)
    return _Finished(record, checksums, round(peak * 2**30), statistics.median(speeds))


def _check_memory(finished: list[_Finished], device: Device) -> Check:
    """A plan that is too cautious only costs speed, so it is no fault."""
    plan = finished[0].record.plan
    predicted, real = sum(plan["predicted"].values()), max(run.peak_bytes for run in finished)
    figures = {"predicted_bytes": predicted, "real_bytes": real, "budget_bytes": plan["budget"]}
    summary = (
        f"{format_bytes(real)} were {'resident' if device == 'cpu' else 'reserved'} at the peak, "
        f"{real / predicted:.0%} of the predicted {format_bytes(predicted)}"
    )
    if real > min(plan["budget"], predicted * (1 + MEMORY_TOLERANCE)):
        return Check("memory", "fault", summary, figures, f"Predicted: {plan['predicted']}\nPlan: {plan['rounding']}")
    return Check("memory", "ok", summary, figures)


def _check_speed(run: _Finished, job: SmallJob, device: Device) -> Check:
    """A figure, never a fault: other programs may share the device."""
    choices = RuntimeConfig(**run.record.plan["rounding"])
    rate, achieved = machine.product_rate(device, choices.dtype), run.tokens_per_second * job.flops_per_token
    figures = {
        "tokens_per_second": round(run.tokens_per_second),
        "flops_per_second": round(achieved),
        "product_flops_per_second": round(rate),
        "share": round(achieved / rate, 4),
        "precision": choices.precision,
    }
    unit = f"{rate / 1e12:,.1f} TFLOP/s" if rate >= 1e12 else f"{rate / 1e9:,.0f} GFLOP/s"
    summary = (
        f"{run.tokens_per_second:,.0f} tokens/s in {choices.precision}, "
        f"{achieved / rate:.0%} of the {unit} measured for large matrix products"
    )
    return Check("speed", "ok", summary, figures)
