"""What a job leaves in its folder: the finished model, and the report."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from onward import console
from onward.checkpoint.lock import FolderLost
from onward.checkpoint.log_history import read_history
from onward.checkpoint.manifest import Checkpoint
from onward.checkpoint.model_folder import FINAL, final_step, remove_final, writing_final
from onward.checkpoint.run_dir import REPORT, faults_of_results
from onward.checkpoint.run_record import FinalModel
from onward.distributed.world import World
from onward.engine.loop import Loop
from onward.engine.metrics_logger import stored_entries
from onward.engine.resume import ResumePoint
from onward.errors import OnwardError
from onward.logs.trackers import catch_up, make_trackers
from onward.recipe.inputs import Inputs
from onward.report.findings.preferences import CHOSEN_COLLAPSE, LENGTH_REWARD, NO_MARGIN
from onward.report.findings.reinforcement import ENTROPY_COLLAPSE, NO_SPREAD, TRUNCATED
from onward.report.findings.replies import UNFINISHED, WRONG
from onward.report.html.page import write_report
from onward.report.task_results import results_in_words
from onward.settings.schema import Settings
from onward.train.best_model import final_checkpoint
from onward.train.export import write_model

# The alarms that nothing else in a launch tells of.
_WARNED_OF = (
    "divergence",
    UNFINISHED,
    WRONG,
    NO_SPREAD,
    TRUNCATED,
    ENTROPY_COLLAPSE,
    CHOSEN_COLLAPSE,
    NO_MARGIN,
    LENGTH_REWARD,
)


def is_complete(point: ResumePoint, settings: Settings, fingerprints: Mapping[str, Any], world: World) -> bool:
    """Whether there is nothing left to do. If so, it tells the user."""
    previous = point.previous
    if previous is None or previous.status != "complete" or point.stored is None or point.is_branch:
        return False
    if point.changes and (previous.settings, previous.fingerprints) != (settings.model_dump(mode="json"), fingerprints):
        return False
    of_final = ["save_dtype", "load_best_model_at_end"]
    if settings.load_best_model_at_end:
        of_final += ["metric_for_best_model", "greater_is_better"]
    if any(previous.settings[key] != getattr(settings, key) for key in of_final):
        return False
    if faults := world.on_rank0(lambda: faults_of_results(point.folder, previous)):
        console.warn(f"The run had ended, but {'; '.join(faults)}. Its results are written again.")
        return False
    console.note(f"The run in {point.folder} is complete, at step {previous.step}. Nothing to do.")
    return True


def send_missing_entries(point: ResumePoint, settings: Settings) -> None:
    """Sends the entries that an outage kept from a tracker when the run ended."""
    if settings.report_to and point.checkpoint and point.previous:
        config = settings.model_dump(mode="json")
        trackers = make_trackers(settings.report_to, point.folder, point.previous.id, settings.run_name, config)
        catch_up(trackers, stored_entries(read_history(point.checkpoint)))


def write_final(loop: Loop, inputs: Inputs) -> None:
    folder, launch = loop.directory.path, loop.launch
    last = Checkpoint.at(folder, loop.clock.step, loop.clock.passes)
    best_step = final_step(launch.record)
    loop.directory.mirror.gather(last if best_step == last.step else Checkpoint.at(folder, best_step))
    chosen = final_checkpoint(loop)

    def record(final: FinalModel) -> None:
        launch.update(final=final)
        launch.write()

    def write() -> FinalModel | None:
        with loop.directory.held.writing(folder / FINAL) as ledger:
            remove_final(folder, launch.record.final)
            with writing_final(ledger, chosen.step, record) as staging:
                write_model(staging, chosen, inputs, inputs.settings, destination=folder / FINAL)
        return launch.record.final

    launch.update(final=loop.world.on_rank0(write))
    console.note(f"Complete at step {loop.clock.step}. The model is in {folder / FINAL}.")


@contextlib.contextmanager
def leaving_report(loop: Loop) -> Iterator[None]:
    """Enter it before the loop, so that the report tells how the launch ended."""
    is_wanted = loop.hooks.writes_report and loop.world.is_first
    try:
        yield
    except KeyboardInterrupt:
        is_wanted = False  # the user is waiting for the process to end
        raise
    finally:
        if is_wanted and loop.has_begun:
            _write_report(loop)


def _write_report(loop: Loop) -> None:
    folder = loop.directory.path
    try:
        with loop.directory.held.writing(folder / REPORT) as ledger:
            summaries = write_report([folder], folder / REPORT)
            ledger.adopt(REPORT)
    except FolderLost:
        return
    except Exception as error:  # not even a fault of onward's own may change the exit code, by which a job is requeued
        cause = str(error) if isinstance(error, OnwardError) else repr(error)
        console.warn(f"{REPORT} was not written: {cause}")
        return
    for summary in summaries:
        if results := results_in_words(summary.run):
            console.note(" ".join(f"{label} {text}." for label, text in results.items()))
        for finding in summary.findings:
            is_the_error = finding.kind == NO_SPREAD and summary.run.status == "failed"
            if finding.alarm and finding.kind in _WARNED_OF and not is_the_error:
                console.warn(finding.message)
