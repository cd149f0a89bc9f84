"""Runs a job's first steps under the tracer."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from onward import console, signals
from onward.distributed.world import World
from onward.engine.protocols import Loss, Method, Optimizer, SupportsBatch
from onward.errors import Stopped
from onward.memory.tracer import MemoryTracer
from onward.train.job import Job


def trace_steps(job: Job, steps: int) -> MemoryTracer:
    """The trainer's own micro-batches and updates, without its evaluations and its closing save."""
    tracer = MemoryTracer(_as_named_in_files(job.train_state.objective), kinds=_kinds(job))
    trainer = dataclasses.replace(job.trainer, method=_Phased(job.trainer.method, tracer))
    steps = min(steps, trainer.schedule.total_steps)
    with tracer, tracer.phase("data"), contextlib.closing(trainer.loop.micro_batches()) as micro_batches:
        for micro in micro_batches:
            tracer.step = micro.step
            trainer.accumulate(micro)
            if micro.last:
                trainer.update(micro.step)
                console.note(f"Traced step {micro.step} of {steps}.")
                if micro.step == steps:
                    break
            _leave_if_stopped(trainer.loop.world)
    return tracer


def _leave_if_stopped(world: World) -> None:
    """Before the loop notices, for it would save a checkpoint that nobody can use."""
    if world.all_max(signals.received() is not None)[0]:
        console.note("Stopped by a signal, with no profile written. Run the same command again.")
        raise Stopped(signals.received() or "a signal")


def _as_named_in_files(objective: Any) -> torch.nn.Module:
    """The objective's modules, without the `model.` that it puts in front of the model's own names."""
    root = torch.nn.Module()
    for name, child in (*objective.named_children(), *objective.model.named_children()):
        if child is not objective.model:
            root.add_module(name, child)
    return root


def _kinds(job: Job) -> dict[str, Callable[[], Mapping[str, Any]]]:
    masters = job.train_state.weights.masters
    optimizers = job.train_state.optimizers.by_name.values()
    return {
        # In fp32 the model computes with the masters themselves.
        "weights" if job.plan.choices.precision in ("fp32", "pure_bf16") else "masters": lambda: masters,
        "gradients": lambda: {name: master.grad for name, master in masters.items()},
        "optimizer": lambda: {name: [o.state.get(master) for o in optimizers] for name, master in masters.items()},
    }


@dataclasses.dataclass(frozen=True)
class _Phased:
    """A gradient method that tells the tracer which part of the step is running."""

    method: Method
    tracer: MemoryTracer

    @property
    def pending(self) -> Mapping[str, Any]:
        return self.method.pending

    def accumulate(self, batch: SupportsBatch, scale: float, step: int) -> Loss:
        with self.tracer.phase("forward"):
            return self.method.accumulate(batch, scale, step)

    def expect_reduce(self) -> None:
        self.method.expect_reduce()

    def reduce(self, step: int) -> float:
        with self.tracer.phase("reduce"):
            return self.method.reduce(step)

    def gradient_is_zero(self, step: int) -> bool:
        return self.method.gradient_is_zero(step)

    def apply(self, optimizer: Optimizer, learning_rate: float, gradient_factor: float, step: int) -> None:
        with self.tracer.phase("optimizer"):
            self.method.apply(optimizer, learning_rate, gradient_factor, step)

    def clear(self) -> None:
        self.method.clear()
