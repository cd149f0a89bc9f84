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
from onward.store.folder import REPORT, faults_of_results, refuse_own_outputs
from onward.store.lock import FolderLost
from onward.store.model_folder import FINAL, remove_final, writing_final
from onward.store.record import FinalModel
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
    last = Checkpoint.at(loop.keeper.folder, loop.clock.step, loop.clock.passes)
    loop.world.first(lambda: _write_final(loop.keeper, last, job.inputs))
    console.note(f"Complete at step {loop.clock.step}. The model is in {loop.keeper.folder / FINAL}.")


def _write_final(keeper: Keeper, last: Checkpoint, inputs: Inputs) -> None:
    def record(final: FinalModel) -> None:
        keeper.record.final = final
        keeper.write_record()

    with keeper.writing(keeper.folder / FINAL) as ledger:
        remove_final(keeper.folder, keeper.record.final)
        with writing_final(ledger, last.step, record) as folder:
            write_model(folder, last, inputs, inputs.settings)


@contextlib.contextmanager
def open_job(settings: Settings, started: float, rows: GivenRows | None = None) -> Iterator[Job | None]:
    """Gives None for a run that is complete. Experiments drive the real engine through this."""
    bound_kernel_caches()
    steered = rehearsal.current()
    settings = steered.options(settings) if steered else settings
    with signals.catching(), joined_world(settings) as world, Keeper(Path(settings.output_dir), world) as keeper:
        keeper.last_act = lambda: _leave_report(keeper)
        inputs = _admitted_inputs(keeper, settings, rows)
        # The fingerprints download the weights, which a first launch that cannot fit should be spared.
        plan = _plan(keeper, inputs) if keeper.stored is None else None
        fingerprints = world.first(lambda: identity.fingerprints_of(inputs))
        if settings.overwrite_output_dir and identity.is_another_job(keeper, settings, inputs.settings, fingerprints):
            keeper.start_over()
            inputs = _admitted_inputs(keeper, settings, rows)  # without what the old run had pinned
            fingerprints = world.first(lambda: identity.fingerprints_of(inputs))
        identity.admit(keeper, settings, inputs.settings, fingerprints)
        if _is_complete(keeper, inputs.settings):
            console.note(f"The run in {keeper.folder} is complete, at step {keeper.record.step}. Nothing to do.")
            yield None
            return
        loop = Loop(keeper, inputs.settings, settings.seed, started, steered)
        with _under_plan(loop, settings, inputs, plan or _plan(keeper, inputs)) as job:
            yield job


@contextlib.contextmanager
def _under_plan(loop: Loop, typed: Settings, inputs: Inputs, plan: Plan) -> Iterator[Job]:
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
                learner = build(inputs.blueprint, inputs.settings, choices, loop.world, _trained_before(keeper))
            keeper.record.plan = plan.to_json()
            keeper.record.origins = identity.origins_of(
                inputs, typed, learner.new_weights, list(learner.weights.masters)
            )
            trainer = start_training(loop, inputs, plan, learner)
        with using_allocator(choices.allocator):
            yield Job(inputs, plan, learner, trainer)


def _trained_before(keeper: Keeper) -> list[str] | None:
    if keeper.stored is None or keeper.stored.origins is None or any(key.startswith("lora_") for key in keeper.changes):
        return None
    return keeper.stored.origins.trained


def _admitted_inputs(keeper: Keeper, settings: Settings, rows: GivenRows | None) -> Inputs:
    world = keeper.world
    _leave_if_stopped(world)
    if keeper.stored is None and settings.resume_from_checkpoint:
        keeper.branch_from(Path(settings.resume_from_checkpoint))
    kept = identity.inherit(settings, keeper.stored)
    inputs = world.each_own(lambda: load_inputs(kept.settings, rows, kept.commits, kept.labels))
    world.each(lambda: refuse_own_outputs(keeper.folder, identity.paths_read(inputs)))
    check_agreement(world, inputs)
    return inputs


def _plan(keeper: Keeper, inputs: Inputs) -> Plan:
    world, stored = keeper.world, keeper.stored.plan if keeper.stored and not keeper.changes_the_step else None
    return world.first(lambda: make_plan(inputs, world.size, stored, earlier_shortage(keeper.folder, inputs.settings)))


def _leave_if_stopped(world: World) -> None:
    world.each(signals.leave_if_stopped)


def _is_complete(keeper: Keeper, settings: Settings) -> bool:
    previous = keeper.previous
    if previous is None or previous.status != "complete" or keeper.stored is None or keeper.is_branching:
        return False
    if keeper.changes and (previous.settings, previous.fingerprints) != (
        keeper.record.settings,
        keeper.record.fingerprints,
    ):
        return False
    if previous.settings["save_dtype"] != settings.save_dtype:
        return False
    faults = keeper.world.first(lambda: faults_of_results(keeper.folder, previous))
    if faults:
        console.warn(f"The run had ended, but {'; '.join(faults)}. Its results are written again.")
    return not faults


def _leave_report(keeper: Keeper) -> None:
    if keeper.is_hurried:
        return
    try:
        with keeper.writing(keeper.folder / REPORT) as ledger:
            summaries = write_report([keeper.folder], keeper.folder / REPORT)
            ledger.adopt(REPORT)
    except FolderLost:
        return
    except Exception as error:  # not even a fault of onward's own may change the exit code, by which a job is requeued
        cause = str(error) if isinstance(error, OnwardError) else repr(error)
        console.warn(f"{REPORT} was not written: {cause}")
        return
    for finding in (finding for summary in summaries for finding in summary.findings):
        if finding.kind == "divergence":
            console.warn(finding.message)
