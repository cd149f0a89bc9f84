from pathlib import Path

import click

from onward import console, stages
from onward.checkpoint.manifest import Checkpoint, itself_as_checkpoint, list_checkpoints
from onward.checkpoint.run_dir import inspect_run
from onward.errors import InputError, OnwardError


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
    """Write a checkpoint as a Hugging Face model. DIR is a run, or one of its checkpoints."""
    with stages.stage("Checking the checkpoint"):
        checkpoint = _choose(folder, step)
    with stages.importing():
        from onward.train.stored_export import export_checkpoint

    moved = {key: place for key, place in places.items() if place}
    with stages.stage("Writing the model"):
        export_checkpoint(
            checkpoint, to, merge=merge, dtype=save_dtype, moved=moved, trust_remote_code=trust_remote_code
        )
    console.note(f"Wrote step {checkpoint.step} of {folder} to {to}.")


def _choose(folder: Path, step: str) -> Checkpoint:
    record, checkpoints = inspect_run(folder), list_checkpoints(folder) or itself_as_checkpoint(folder)
    if step == "best" and record.best_step is None:
        raise InputError(f"{folder} has no best checkpoint: none was evaluated.", "Give a step, or leave --step out.")
    wanted = str(record.best_step) if step == "best" else step.lstrip("0") or "0"
    matching = [checkpoint for checkpoint in checkpoints if wanted in ("last", str(checkpoint.step))]
    if not matching:
        steps = ", ".join(dict.fromkeys(str(checkpoint.step) for checkpoint in checkpoints)) or "none yet"
        raise InputError(f"{folder} has no checkpoint for --step {step}.", f"Its checkpoints are at steps: {steps}.")
    if faults := matching[-1].faults():
        raise OnwardError(f"The checkpoint is damaged: {'; '.join(faults)}.", "Export an earlier one, with --step.")
    return matching[-1]
