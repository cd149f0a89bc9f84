import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from onward import console, signals, stages
from onward.cli.options import SettingsCommand, json_option, print_json
from onward.errors import EXIT_FAILED, InputError
from onward.settings.load import load_settings

if TYPE_CHECKING:
    from onward.audit.traces import Case

_SEEDS = "11,17,29,47,83"
_JOB_STEPS, _SCRIPT_STEPS = 6, 12  # a script's fault may take some steps to show
_EVALUATED_EXAMPLES = 16


class _AuditCommand(SettingsCommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:split])
        ctx.params["script"] = args[split + 1 :] if "--" in args else None
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", "[CONFIG | -- COMMAND...]"]


@click.command("audit", cls=_AuditCommand)
@click.option("--seeds", metavar="N,N,...", help=f"For the built-in job. Default: {_SEEDS}.")
@click.option(
    "--steps",
    type=click.IntRange(min=2),
    help=f"The number of steps to audit. Default: {_JOB_STEPS} for a CONFIG, {_SCRIPT_STEPS} for a COMMAND.",
)
@click.option(
    "--scratch",
    type=click.Path(exists=True, file_okay=False, writable=True),
    help="Where the audit keeps its checkpoints while it runs. Default: the system's temporary folder.",
)
@json_option
def command(
    config: str | None,
    flags: dict[str, Any],
    script: list[str] | None,
    seeds: str | None,
    steps: int | None,
    scratch: str | None,
    as_json: bool,
) -> int:
    """Prove that a job resumes exactly, or show where it does not.

    With CONFIG or settings, audit the first steps of that job. With `-- python train.py`, audit a script that uses
    onward.Run. Neither touches the run's own folder. With neither, show on a small built-in job what a checkpoint
    must hold.
    """
    is_built_in = script is None and not config and not flags
    if script is not None and (config or flags or not script):
        raise InputError("Give either settings or a command after --.", "As in: onward audit -- python train.py")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError(
            "onward audit starts the job several times, so it cannot itself be one of its ranks.",
            "Run it alone, with --nproc-per-node, or as in: onward audit -- torchrun --nproc-per-node 2 train.py",
        )
    if is_built_in and steps:
        raise InputError("--steps is for a job of your own.", "Give a CONFIG or a command, or leave it out.")
    if seeds is not None and not is_built_in:
        raise InputError("--seeds is for the built-in job.", "Leave it out: your job is audited with its own seed.")
    cases = []
    with signals.catching(), tempfile.TemporaryDirectory(prefix="onward-audit-", dir=scratch) as name:
        folder = Path(name).resolve()
        if is_built_in:
            found = _built_in(_parse_seeds(_SEEDS if seeds is None else seeds), folder)
        else:
            found = _own(script or _train_command(config, flags, folder), folder, steps, is_script=bool(script))
        for case in found:
            cases.append(case)
            if not as_json:
                click.echo(str(case))
            if case.cause:
                console.note(_explanation(case))
    # The other scenarios leave state out on purpose.
    ok = all(case.exact for case in cases if not is_built_in or case.scenario.startswith("full_"))
    if as_json:
        print_json({"ok": ok, "cases": [{**asdict(case), "exact": case.exact} for case in cases]})
    if ok:
        console.note("Every complete checkpoint resumed bit for bit.")
    return 0 if ok else EXIT_FAILED


def _parse_seeds(text: str) -> list[int]:
    try:
        return [int(word) for word in text.split(",")]
    except ValueError:
        raise InputError(f"--seeds cannot be {text!r}.", f"Give whole numbers, such as {_SEEDS}.") from None


def _built_in(seeds: list[int], scratch: Path) -> Iterator["Case"]:
    with stages.importing("PyTorch"):
        from onward.audit.builtin import demonstrate

    for number, seed in enumerate(seeds):
        yield from demonstrate(seed, scratch / str(number))


def _own(words: list[str], scratch: Path, steps: int | None, *, is_script: bool) -> Iterator["Case"]:
    with stages.importing("PyTorch"):
        from onward.audit.runner import AuditRunner

    return AuditRunner(words, scratch, steps or (_SCRIPT_STEPS if is_script else _JOB_STEPS), is_script).audit()


def _train_command(config: str | None, flags: dict[str, Any], scratch: Path) -> list[str]:
    settings = load_settings(config, flags)
    if settings.nnodes > 1:
        raise InputError("An audit runs on one machine, and this job has several.", "Add --nnodes 1 --node-rank 0.")
    flags = flags | {"output_dir": scratch / "run"}
    if (settings.eval_data or settings.eval_fraction) and not settings.resume_from_checkpoint:
        flags["eval_max_samples"] = min(settings.eval_max_samples or _EVALUATED_EXAMPLES, _EVALUATED_EXAMPLES)
    words = [
        f"--{key.replace('_', '-')}={value}"
        for key, given in flags.items()
        for value in (given if isinstance(given, tuple) else [given])
    ]
    return [sys.executable, "-m", "onward", "train", *words, *(["--", config] if config else [])]


def _explanation(case: "Case") -> str:
    what = (
        "The job does not repeat, so no resume can be judged: two uninterrupted runs differ"
        if case.scenario == "repeat"
        else "The resumed run differs"
    )
    return f"{what} from step {case.first_divergent_step}, first in {case.first_tensor}.\nLikely cause: {case.cause}"
