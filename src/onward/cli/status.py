import shlex
from pathlib import Path

import click

from onward import console
from onward.checkpoint.manifest import list_checkpoints
from onward.checkpoint.run_dir import faults_of_results, find_losses, inspect_run, size_of
from onward.checkpoint.run_record import RunRecord
from onward.cli.options import json_option, print_json
from onward.errors import InputError

_JUDGED_TASKS = ("grpo", "dpo", "kto", "reward")


@click.command("status")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@json_option
def command(folder: Path, as_json: bool) -> None:
    """Show where a run stands, and the command that resumes it."""
    record = inspect_run(folder)
    checkpoints = list_checkpoints(folder)
    damaged = {one for one in checkpoints if one.faults(by_size_only=True) and one.committed}  # or it was just pruned
    whole = [one for one in checkpoints if one not in damaged]
    faults = find_losses(folder, record, by_size_only=True)
    if record.status == "complete" and faults_of_results(folder, record, by_size_only=True):
        record.status = "stopped"  # the same command completes it
    step = record.step
    if record.status in ("stopped", "failed"):
        step = whole[-1].step if whole else 0
    weaker = any(launch.promise == "weaker" for launch in record.starts)
    resume_command = None if record.status in ("complete", "running") else _command(record, folder)
    figures, results = _results(record, folder)
    if as_json:
        listed = [
            {"name": c.name, "step": c.step, "passes": c.passes, "bytes": size_of(c), "damaged": c in damaged}
            for c in checkpoints
        ]
        print_json(
            {
                "status": record.status,
                "step": step,
                "total_steps": record.total_steps,
                "checkpoints": listed,
                "best_step": record.best_step,
                "promise": "weaker" if weaker else "exact",
                "command": resume_command,
                "faults": faults,
                **figures,
            }
        )
        return
    total = record.total_steps
    lines = [f"{folder}: {record.status}, " + (f"at step {step} of {total}" if total else "before its first step")]
    if record.starts and record.status != "running":
        lines.append(f"Launch {len(record.starts)} ended: {record.starts[-1].outcome or 'killed'}")
    lines += [f"{label}: {text}" for label, text in results.items()]
    lines.append("Resumes: not bitwise identical" if weaker else "Resumes: bitwise identical")
    lines.append("Checkpoints:" if checkpoints else "Checkpoints: none")
    for checkpoint in checkpoints:
        best = "  best" if checkpoint.step == record.best_step and not checkpoint.passes else ""
        remark = "  damaged" if checkpoint in damaged else best
        lines.append(f"  {checkpoint.name:<20}{console.format_bytes(size_of(checkpoint)):>10}{remark}")
    lines += [f"Fault: {fault}" for fault in faults]
    if resume_command:
        lines.append(f"To resume: {resume_command}")
    click.echo(console.printable("\n".join(lines)))


def _results(record: RunRecord, folder: Path) -> tuple[dict[str, float], dict[str, str]]:
    """The reward, or the margin and the accuracy, as numbers and in words."""
    if record.settings.get("task") not in _JUDGED_TASKS:
        return {}, {}
    from onward.report.parse.read import read_runs
    from onward.report.task_results import results_in_words, task_results

    try:
        (run,) = read_runs(folder)
    except InputError as error:
        return {}, {"Results": f"not known. {error.cause}"}
    return {result.key: result.last for result in task_results(run)}, results_in_words(run)


def _command(record: RunRecord, folder: Path) -> str | None:
    if not record.starts or not record.starts[-1].command:
        return None
    launch = record.starts[-1]
    words, written_to = launch.command, record.settings.get("output_dir")
    if "train" in words and written_to and Path(launch.working_directory, written_to).resolve() != folder.resolve():
        words = [*words, "--output-dir", str(folder.absolute())]  # the folder has moved
    return f"cd {shlex.quote(launch.working_directory)} && {shlex.join(words)}"
