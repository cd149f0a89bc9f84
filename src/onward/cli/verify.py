from pathlib import Path

import click

from onward import console, stages
from onward.checkpoint.manifest import Checkpoint, itself_as_checkpoint, list_folders
from onward.checkpoint.model_folder import FINAL
from onward.checkpoint.run_dir import find_losses, inspect_run
from onward.checkpoint.run_record import RECORD, RunRecord, read_record
from onward.cli.options import json_option, print_json
from onward.errors import EXIT_FAILED
from onward.remote.progress import own_faults
from onward.remote.reading import MirroredRun, mirror_address, reading

Verification = dict[str, str | list[str]]


@click.command("verify")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@json_option
def command(folder: Path, as_json: bool) -> int:
    """Check a run's checkpoints, finished model and data against their checksums.

    DIR may also be one checkpoint, or a remote_dir, which holds no data.
    """
    if address := mirror_address(folder):
        return reading(address, lambda run: _verify_mirror(run, as_json))
    folders = list_folders(folder) or itself_as_checkpoint(folder)
    # A checkpoint is enough to rebuild run.json from, so its damage is told apart from a folder that holds no run.
    record = read_record(folder) if any(checkpoint.committed for checkpoint in folders) else inspect_run(folder)
    faults = find_losses(folder, record) if record else [f"{folder / RECORD} is missing or damaged"]
    results = [_check(checkpoint) for checkpoint in folders]
    return _show(record, results, faults, as_json, with_data=True)


def _verify_mirror(run: MirroredRun, as_json: bool) -> int:
    results: list[Verification] = []
    for stored in run.index.checkpoints:
        with stages.stage(f"Checking {stored.name}"):
            faults = run.checkpoint_faults(stored)
        results.append({"name": stored.name, "status": "damaged" if faults else "ok", "faults": faults})
    with stages.stage("Checking the logs and the model"):
        faults = run.file_faults()
    return _show(run.record, results, faults, as_json, with_data=False)


def _show(
    record: RunRecord | None, results: list[Verification], faults: list[str], as_json: bool, *, with_data: bool
) -> int:
    from onward.data.checking import check_data

    data = list(check_data(record.origins.token_caches)) if with_data and record and record.origins else []
    # A complete run no longer needs its files, which their owner may well have edited since.
    unsound = ("damaged",) if record and record.status == "complete" else ("damaged", "changed")
    is_whole = not faults and not any(result["status"] == "damaged" for result in results)
    is_whole &= not any(one.status in unsound for one in data)
    if as_json:
        print_json({"ok": is_whole, "checkpoints": results, "faults": faults, "data": [one._asdict() for one in data]})
    else:
        lines = [
            f"{result['name']}: {result['status']}" + "".join(f"\n  {fault}" for fault in result["faults"])
            for result in results
        ]
        lines += [f"Fault: {fault}" for fault in faults]
        if record and record.final and record.status == "complete" and not faults:
            lines.append(f"{FINAL}: ok")
        lines = lines or ["There is no checkpoint yet."]
        lines += [f"{one.name}: {one.status}" + (f" ({one.detail})" if one.detail else "") for one in data]
        click.echo(console.printable("\n".join(lines)))
    return 0 if is_whole else EXIT_FAILED


def _check(checkpoint: Checkpoint) -> Verification:
    with stages.stage(f"Checking {checkpoint.name}"):
        faults = own_faults(checkpoint) if checkpoint.committed else []
    if not checkpoint.committed:  # also where a running job has pruned it meanwhile
        return {"name": checkpoint.name, "status": "unfinished", "faults": []}
    return {"name": checkpoint.name, "status": "damaged" if faults else "ok", "faults": faults}
