"""What each optimisation gains on a CPU: a step of the whole benchmark job without it, over one with all of them.

    python benchmarks/optimisations.py --data gsm8k_train.jsonl

A shared machine changes its speed from minute to minute. So all variants take steps in turn, on one model, and each
is set against the unchanged steps of its own turn. Memory is the peak of live tensors.
"""

import argparse
import contextlib
import dataclasses
import statistics
import time
from typing import Any
from unittest import mock

from onward.distributed.world import World
from onward.memory.allocator import Allocator, bound_kernel_caches, set_allocator
from onward.memory.tracer import MemoryTracer
from onward.models.fast import cpu_matmul, kernels, scorer, written_kernels
from onward.planner.hardware import choose_precision
from onward.planner.search import first_choices
from onward.recipe import optimizers, sampling
from onward.recipe.build import build
from onward.recipe.inputs import load_inputs
from onward.settings.load import load_settings
from speed_jobs import JOBS

UNCHANGED = ("nothing changed", "nothing changed, again")


@dataclasses.dataclass
class Variant:
    patch: tuple[Any, str, Any] | None = None
    allocator: Allocator = "keep"


def variants() -> dict[str, Variant]:
    swapped = not cpu_matmul._onednn_is_faster_in_fp32()
    return {
        UNCHANGED[0]: Variant(),
        "stock norms": Variant((written_kernels, "_normalise", kernels.normalise)),
        "stock rotary embedding": Variant((written_kernels, "_rotate", kernels.rotate)),
        "stock gated activation": Variant((written_kernels, "_gated", kernels.gated)),
        UNCHANGED[1]: Variant(),
        "clipping in a sweep of its own": Variant((optimizers, "_takes_divisor", lambda gradient: False)),
        f"products by {'oneDNN' if swapped else 'MKL'}": Variant(
            (cpu_matmul, "_onednn_is_faster_in_fp32", lambda: swapped)
        ),
        "a dense gradient for the embedding": Variant((scorer, "add_embedding_gradients_in_place", lambda *_: None)),
        "malloc as it comes": Variant(allocator="system"),
    }


class Steps:
    """The job's first step, again and again, at a learning rate of zero."""

    def __init__(self, data: str, precision: str) -> None:
        job = JOBS["gsm8k"]
        given = {"model": job.model, "data": data, "precision": precision, "max_samples": job.batch_size}
        inputs = load_inputs(load_settings(None, given))
        self.precision = choose_precision(inputs.settings, "cpu")[0]
        choices = first_choices(inputs.settings, "cpu", self.precision, fast_path=True, compiled=False)
        self.train_state = build(inputs.model_spec, inputs.task, choices, World())
        source, split = inputs.data.source, sampling.micro_batch_splitter(inputs, choices.micro_batch_tokens)
        groups = [group for (group,) in split(source.lengths.tolist(), 1)]
        self.batches = [self.train_state.objective.collate([source[index] for index in group]) for group in groups]

    def take(self, variant: Variant, tracer: MemoryTracer | None = None) -> float:
        """Gives the seconds."""
        objective, method = self.train_state.objective, self.train_state.method
        with mock.patch.object(*variant.patch) if variant.patch else contextlib.nullcontext():
            objective.scorer = type(objective.scorer)(objective.model, objective.scorer.head.chunk_tokens)
            began = time.perf_counter()
            with tracer or contextlib.nullcontext():
                for batch in self.batches:
                    method.accumulate(batch, 1 / batch.target_count, 1)
                method.apply(self.train_state.optimizers, 0.0, 0.5 / method.reduce(1), 1)
                method.clear()
            return time.perf_counter() - began

    def peak_bytes(self, variant: Variant) -> int:
        (optimizer,) = self.train_state.optimizers.by_name.values()
        tracer = MemoryTracer(self.train_state.objective, optimizer)
        self.take(variant, tracer)
        return tracer.peak_bytes


@bound_kernel_caches()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="GSM8K's training set, as JSON lines")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=[""], help="words from the names of the variants to take")
    options = parser.parse_args()
    steps, words = Steps(options.data, options.precision), [*options.only, *UNCHANGED]
    every = {name: variant for name, variant in variants().items() if any(word in name for word in words)}
    print(f"{steps.precision}, {sum(batch.tokens for batch in steps.batches):,} tokens a step", flush=True)

    set_allocator("keep")
    steps.take(Variant())  # makes the optimizer's state
    peaks = {
        name: steps.peak_bytes(variant) for name, variant in every.items() if variant.patch or name == UNCHANGED[0]
    }
    ratios: dict[str, list[float]] = {name: [] for name in every}
    for _ in range(options.turns):
        seconds = {}
        for name, variant in every.items():
            if variant.allocator != "keep":
                set_allocator(variant.allocator)
            seconds[name] = steps.take(variant)
            if variant.allocator != "keep":
                set_allocator("keep")
                steps.take(Variant())  # fills the heap again
        unchanged = statistics.mean(seconds[name] for name in UNCHANGED)
        print(f"An unchanged step took {unchanged:.2f} s.", flush=True)
        for name in every:
            ratios[name].append(seconds[name] / unchanged - 1)
    for name, turns in ratios.items():
        memory = f"{peaks[name] / peaks[UNCHANGED[0]] - 1:+.1%}" if name in peaks else ""
        print(f"{name:42} time {statistics.median(turns):+6.1%} ({min(turns):+.1%} to {max(turns):+.1%})  {memory}")


if __name__ == "__main__":
    main()
