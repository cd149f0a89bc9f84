from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import click

from onward import console, stages
from onward.checkpoint.manifest import Checkpoint, itself_as_checkpoint, list_checkpoints
from onward.checkpoint.model_folder import check_export_target
from onward.checkpoint.run_dir import inspect_run
from onward.checkpoint.run_record import RunRecord
from onward.errors import InputError, OnwardError
from onward.remote.index import StoredCheckpoint
from onward.remote.progress import own_faults
from onward.remote.reading import MirroredRun, mirror_address, reading

Listed = TypeVar("Listed", Checkpoint, StoredCheckpoint)


@click.command("export")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--to", required=True, type=click.Path(path_type=Path), help="A new or empty folder.")
@click.option("--step", default="last", metavar="N|best|last", help="The checkpoint to export. Default: the last.")
@click.option("--merge", is_flag=True, help="Merge a LoRA adapter into its base model.")
@click.option(
    "--save-dtype",
    type=click.Choice(["auto", "fp32", "bf16", "fp16"]),
    help="The dtype of the weights. Default: the run's save_dtype.",
)
@click.option("--model", help="Where the model that the run started from is now, if it has moved.")
@click.option("--tokenizer", help="Where the run's tokenizer is now, if it has moved.")
@click.option("--chat-template", help="Where the run's chat template is now, if it has moved.")
@click.option("--trust-remote-code", is_flag=True, help="Run the Python code that comes with the model.")
def command(
    folder: Path,
    to: Path,
    step: str,
    merge: bool,
    save_dtype: str | None,
    trust_remote_code: bool,
    **places: str | None,
) -> None:
    """Write a checkpoint as a Hugging Face model. DIR is a run, its remote_dir, or one of its checkpoints."""
    address, moved = mirror_address(folder), {key: place for key, place in places.items() if place}

    def export(checkpoint: Checkpoint) -> None:
        with stages.importing():
            from onward.train.stored_export import export_checkpoint

        with stages.stage("Writing the model"):
            export_checkpoint(
                checkpoint, to, merge=merge, dtype=save_dtype, moved=moved, trust_remote_code=trust_remote_code
            )
        console.note(f"Wrote step {checkpoint.step} of {address or folder} to {to}.")

    if address:
        check_export_target(to)
        # Beside the target, since the temporary folder may be too small for a checkpoint.
        scratch = next(parent for parent in to.absolute().parents if parent.is_dir())
        reading(address, lambda run: export(_fetch(run, step)), scratch)
    else:
        with stages.stage("Checking the checkpoint"):
            checkpoint = _choose(folder, step)
        export(checkpoint)


def _choose(folder: Path, step: str) -> Checkpoint:
    record, checkpoints = inspect_run(folder), list_checkpoints(folder) or itself_as_checkpoint(folder)
    chosen = _at_step(checkpoints, step, record, str(folder))
    faults = chosen.faults()
    if faults and not own_faults(chosen):
        raise InputError(f"{folder} has only this machine's files of {chosen.name}.", "Export from the remote_dir.")
    _refuse_damage(faults)
    return chosen


def _fetch(run: MirroredRun, step: str) -> Checkpoint:
    stored = _at_step(run.index.checkpoints, step, run.record, run.store.address)
    with stages.stage(f"Fetching {stored.name}"):
        checkpoint, faults = run.fetch_checkpoint(stored)
    _refuse_damage(faults)
    return checkpoint


def _at_step(checkpoints: Sequence[Listed], step: str, record: RunRecord, folder: str) -> Listed:
    if step == "best" and record.best_step is None:
        raise InputError(f"{folder} has no best checkpoint: none was evaluated.", "Give a step, or leave --step out.")
    wanted = str(record.best_step) if step == "best" else step.lstrip("0") or "0"
    matching = [checkpoint for checkpoint in checkpoints if wanted in ("last", str(checkpoint.step))]
    if not matching:
        steps = ", ".join(dict.fromkeys(str(checkpoint.step) for checkpoint in checkpoints)) or "none yet"
        raise InputError(f"{folder} has no checkpoint for --step {step}.", f"Its checkpoints are at steps: {steps}.")
    return matching[-1]


def _refuse_damage(faults: list[str]) -> None:
    if faults:
        raise OnwardError(f"The checkpoint is damaged: {'; '.join(faults)}.", "Export an earlier one, with --step.")
