from pathlib import Path

import click

from onward import console
from onward.cli.options import json_option, print_json
from onward.errors import EXIT_FAILED
from onward.store.checkpoints import MANIFEST, Checkpoint, itself_as_checkpoint, list_folders
from onward.store.folder import inspect_run


@click.command("verify")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@json_option
def command(folder: Path, as_json: bool) -> int:
    """Check a run's checkpoints against their checksums. DIR may also be one checkpoint."""
    folders = list_folders(folder) or itself_as_checkpoint(folder)
    expected = None if any(checkpoint.committed for checkpoint in folders) else inspect_run(folder).last_checkpoint
    results = [_check(checkpoint) for checkpoint in folders]
    damaged = any(result["status"] == "damaged" for result in results)
    if as_json:
        print_json({"ok": not damaged and not expected, "checkpoints": results})
    else:
        lines = [
            f"{result['name']}: {result['status']}" + "".join(f"\n  {fault}" for fault in result["faults"])
            for result in results
        ]
        if expected:
            lines.append(f"The run had reached {expected}, but no checkpoint with a {MANIFEST} is left.")
        click.echo(console.printable("\n".join(lines) or "There is no checkpoint yet."))
    return EXIT_FAILED if damaged or expected else 0


def _check(checkpoint: Checkpoint) -> dict[str, str | list[str]]:
    faults = checkpoint.faults() if checkpoint.committed else []
    if not checkpoint.committed:  # also where a running job has pruned it meanwhile
        return {"name": checkpoint.name, "status": "unfinished", "faults": []}
    return {"name": checkpoint.name, "status": "damaged" if faults else "ok", "faults": faults}
