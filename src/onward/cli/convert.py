import shlex
from pathlib import Path

import click

from onward import console
from onward.convert.run import convert_config
from onward.convert.trl import TRAINERS
from onward.convert.writing import listed
from onward.settings.foreign import PEERS


@click.command("convert")
@click.argument("old", type=click.Path(path_type=Path))
@click.option("--to", required=True, type=click.Path(path_type=Path), help="The YAML file to write.")
@click.option(
    "--gpus",
    type=click.IntRange(min=1),
    metavar="N",
    help="The GPUs that the old job ran on, which its batch depends on. Default: 1, unless the config says.",
)
@click.option(
    "--from",
    "peer",
    type=click.Choice(PEERS, case_sensitive=False),
    help="Whose config it is. Default: its keys tell.",
)
@click.option("--trainer", type=click.Choice(TRAINERS), help="Which of TRL's it is for, where its keys do not tell.")
def command(old: Path, to: Path, gpus: int | None, peer: str | None, trainer: str | None) -> None:
    """Write another trainer's config as onward's.

    OLD is a config of Axolotl, LLaMA-Factory or TRL, or Trainer's arguments as JSON. If onward cannot do its job,
    the command gives every reason and exits 2.
    """
    job = convert_config(old.expanduser(), to.expanduser(), gpus=gpus, peer=peer, trainer=trainer)
    console.note(f"Wrote {' and '.join(map(str, (job.target, *job.files)))} from this config of {job.peer}.")
    key = "batch_tokens" if "batch_tokens" in job.lines else "batch_size"
    advice = "" if job.gpus else " If the old job ran on more GPUs, convert it again with --gpus."
    console.note(f"{key} is {job.lines[key].value:,} ({job.lines[key].origin}).{advice}")
    marked = [(name, line) for name, line in job.lines.items() if line.todo]
    marked += [(entry.value["path"], entry) for entries in job.entries.values() for entry in entries if entry.todo]
    sections = {
        "What differs": listed(job.differences),
        "Before you train, see to the lines marked TODO": [f"{name}: {line.todo.strip()}" for name, line in marked],
    }
    for heading, notes in sections.items():
        if notes:
            console.note("\n  ".join([f"\n{heading}:", *notes]))
    name, ranks = shlex.quote(str(job.target)), f" --nproc-per-node {job.gpus}" if (job.gpus or 1) > 1 else ""
    console.note(f"\nLook at its examples with `onward data {name}`, and start it with `onward train {name}{ranks}`.")
