"""`onward doctor`."""

import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from onward import console, signals
from onward.cli.options import json_option, print_json
from onward.doctor.check import Check
from onward.errors import EXIT_FAILED, OnwardError


@click.command("doctor")
@json_option
def command(as_json: bool) -> int:
    """Check this machine: the device, the kernels against stock transformers, an exact resume, memory and speed.

    It needs no network and no data. It exits 1 on a fault, and prints what to paste into a bug report.
    """
    started, checks = time.monotonic(), []
    show = console.note if as_json else lambda line: click.echo(console.printable(line))
    console.note("Checking this machine, which takes up to 3 minutes.")
    with signals.catching(), _scratch_folder() as scratch:
        from onward.doctor.examination import examine
        from onward.doctor.machine import describe_software

        software = describe_software()
        show(f"{'versions':<10}{'':<9}{_versions(software)}")
        for check in examine(software, Path(scratch)):
            checks.append(check)
            show(_line(check))
    seconds, faults = time.monotonic() - started, sum(check.status == "fault" for check in checks)
    if as_json:
        by_name = {
            check.name: {key: value for key, value in asdict(check).items() if key != "name"} for check in checks
        }
        print_json({"ok": not faults, "seconds": round(seconds, 1), "software": software, "checks": by_name})
    elif faults:
        show(f"\nFound {console.counted(faults, 'fault')}. Paste this into a bug report:\n")
        show(_bug_report(software, checks))
    else:
        show(f"\nFound no fault, in {console.format_duration(seconds)}.")
    return EXIT_FAILED if faults else 0


def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory(prefix="onward-doctor-")
    except OSError as error:
        raise OnwardError(
            f"Cannot make a temporary folder: {error}.", "Set TMPDIR to a folder with 4 GB free."
        ) from None


def _versions(software: dict[str, Any]) -> str:
    names = ("onward", "python", "torch", "transformers", "peft", "triton")
    return ", ".join(f"{name} {software[name]}" for name in names if name in software)


def _line(check: Check) -> str:
    return f"{check.name:<10}{'FAULT' if check.status == 'fault' else check.status:<9}{check.summary}"


def _bug_report(software: dict[str, Any], checks: list[Check]) -> str:
    lines = [f"{key}: {value}" for key, value in software.items() if value is not None]
    lines += ["", *map(_line, checks)]
    lines += [f"\n{check.name}:\n{check.evidence.rstrip()}" for check in checks if check.evidence]
    return "\n".join(["```", *lines, "```"])
