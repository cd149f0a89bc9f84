"""One rank's way from settings to a finished run."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from onward import console, signals
from onward.core import rehearsal
from onward.core.keeper import Keeper
from onward.core.loop import Loop
from onward.core.world import World
from onward.data.cache import cache_folder
from onward.data.origins import GivenRows
from onward.errors import OnwardError
from onward.launch import identity
from onward.launch.export import write_model
from onward.launch.ranks import check_agreement, joined_world
from onward.launch.shortage import earlier_shortage, noting_shortage
from onward.launch.start import start_training
from onward.launch.switches import torch_switches
from onward.memory.allocator import bound_kernel_caches, trim, using_allocator
from onward.memory.unmapped import loading_unmapped
from onward.plan.guard import guarding
from onward.plan.planner import Plan, make_plan
from onward.plan.stored import is_read_unmapped
from onward.recipe.build import Learner, build
from onward.recipe.inputs import Inputs, load_inputs
from onward.report.page import write_report
from onward.settings.schema import Settings
from onward.store.checkpoints import Checkpoint
from onward.store.folder import FINAL, REPORT, holds_model
from onward.trainer.trainer import Trainer


@dataclass(frozen=True)
class Job:
    """Built, restored, and ready for `trainer.train()`."""

    inputs: Inputs
    plan: Plan
    learner: Learner
    trainer: Trainer


def run_job(settings: Settings, started: float, rows: GivenRows | None = None) -> None:
    """Train to the end and write `final/`, or raise `Stopped`. `started` is when `time_limit` began to count."""
    with open_job(settings, started, rows) as job:
        if job is not None:
            job.trainer.train()
            finish(job)


def finish(job: Job) -> None:
    """Writes `final/` from the last checkpoint. The job cannot train on afterwards."""
    loop = job.trainer.loop
    for optimizer in job.learner.optimizers.by_name.values():
        optimizer.state.clear()  # room for the export
    trim()
    final, last = loop.keeper.folder / FINAL, Checkpoint.at(loop.keeper.folder, loop.clock.step, loop.clock.passes)
    loop.world.first(lambda: write_model(final, last, job.inputs, job.inputs.settings))
    console.note(f"Complete at step {loop.clock.step}. The model is in {final}.")


@contextlib.contextmanager
def open_job(settings: Settings, started: float, rows: GivenRows | None = None) -> Iterator[Job | None]:
    """Gives None for a run that is complete. Experiments drive the real engine through this."""
    bound_kernel_caches()
    steered = rehearsal.current()
    settings = steered.options(settings) if steered else settings
    with signals.catching(), joined_world(settings) as world, _keeping(settings, world) as keeper:
        inputs = _agreed_inputs(keeper, settings, rows)
        # The fingerprints download the weights, which a first start that cannot fit should be spared.
        is_new = keeper.stored is None and not settings.resume_from_checkpoint
        plan = _plan(keeper, inputs) if is_new else None
        identity.admit(keeper, inputs.settings, world.first(lambda: identity.fingerprints_of(inputs)))
        if _is_complete(keeper, inputs.settings):
            console.note(f"The run in {keeper.folder} is complete, at step {keeper.record.step}. Nothing to do.")
            yield None
            return
        loop = Loop(keeper, inputs.settings, settings.seed, started, steered)
        with _under_plan(loop, inputs, plan or _plan(keeper, inputs)) as job:
            yield job


@contextlib.contextmanager
def _keeping(settings: Settings, world: World) -> Iterator[Keeper]:
    keeper = Keeper(Path(settings.output_dir), world)
    try:
        with keeper:
            yield keeper
    finally:
        _leave_report(keeper)  # after the keeper has recorded how the start ended


@contextlib.contextmanager
def _under_plan(loop: Loop, inputs: Inputs, plan: Plan) -> Iterator[Job]:
    """Builds and restores the job, and holds the process to the plan for as long as it is open."""
    keeper, choices = loop.keeper, plan.choices
    _leave_if_stopped(loop.world)
    with (
        torch_switches(choices),
        guarding(choices.device, plan.peak, plan.budget, cache_folder()),
        noting_shortage(keeper, plan, inputs.settings),
        contextlib.closing(loop),
    ):
        with using_allocator("release" if choices.device == "cpu" else "system"):
            with loading_unmapped() if is_read_unmapped(inputs, choices) else contextlib.nullcontext():
                learner = build(inputs.blueprint, inputs.settings, choices, loop.world)
            keeper.record.plan, keeper.record.origins = plan.to_json(), identity.origins_of(inputs, learner.new_weights)
            trainer = start_training(loop, inputs, plan, learner)
        with using_allocator(choices.allocator):
            yield Job(inputs, plan, learner, trainer)


def _agreed_inputs(keeper: Keeper, settings: Settings, rows: GivenRows | None) -> Inputs:
    world = keeper.world
    _leave_if_stopped(world)
    commits = identity.pinned_commits(settings, keeper.stored)
    inputs = world.each_own(lambda: load_inputs(settings, rows, commits))
    check_agreement(world, inputs)
    return inputs


def _plan(keeper: Keeper, inputs: Inputs) -> Plan:
    world, stored = keeper.world, keeper.stored.plan if keeper.stored and not keeper.changes_the_step else None
    return world.first(lambda: make_plan(inputs, world.size, stored, earlier_shortage(keeper.folder, inputs.settings)))


def _leave_if_stopped(world: World) -> None:
    world.each(signals.leave_if_stopped)


def _is_complete(keeper: Keeper, settings: Settings) -> bool:
    previous = keeper.previous
    return (
        previous is not None
        and previous.status == "complete"
        and keeper.stored is not None
        and (not keeper.changes or previous.settings == keeper.record.settings)
        and previous.settings.get("save_dtype") == settings.save_dtype
        and keeper.world.first(lambda: holds_model(keeper.folder / FINAL))
    )


def _leave_report(keeper: Keeper) -> None:
    if keeper.has_begun and not keeper.is_hurried and keeper.world.is_first:
        try:
            summaries = write_report([keeper.folder], keeper.folder / REPORT)
        except (OnwardError, OSError) as error:
            console.warn(f"{REPORT} was not written: {error}")
            return
        for finding in (finding for summary in summaries for finding in summary.findings):
            if finding.kind == "divergence":
                console.warn(finding.message)
