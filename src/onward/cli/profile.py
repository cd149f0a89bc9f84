"""`onward profile`."""

import functools
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from onward import stages
from onward.cli.options import json_option, print_json, settings_command
from onward.console import format_bytes, printable
from onward.settings.load import load_settings
from onward.settings.schema import Settings

if TYPE_CHECKING:
    from onward.profile.summary import Profile


@settings_command("profile")
@click.option("--steps", type=click.IntRange(min=1), default=3, show_default=True, help="The number of steps to trace.")
@json_option
def command(config: str | None, flags: dict[str, Any], steps: int, as_json: bool) -> None:
    """Trace memory through real steps, into output_dir/profile. A run in output_dir is left as it is."""
    settings = load_settings(config, flags)

    from onward.launcher.launch import launch

    launch(settings, functools.partial(_profile_and_print, steps=steps, as_json=as_json))


def _profile_and_print(settings: Settings, steps: int, as_json: bool) -> None:
    with stages.importing():
        from onward.profile.run import profile_job

    if not (profiles := profile_job(settings, steps)):
        return
    if as_json:
        print_json({**asdict(profiles[0]), "peak_bytes_by_rank": [profile.peak_bytes for profile in profiles]})
    else:
        click.echo(printable("\n".join(_lines(profiles))))


def _lines(profiles: list["Profile"]) -> list[str]:
    first, kinds = profiles[0], profiles[0].kinds()
    lines = [f"Live tensors peak at {format_bytes(first.peak_bytes)}: {first.peak_at}.", ""]
    lines += [
        f"{kind!s:<14}{live!s:>12}{planned!s:>14}".rstrip() for kind, live, planned in [kinds.header, *kinds.rows]
    ]
    lines += ["", *(f"{label:<28}{format_bytes(size):>12}" for label, size in first.totals.items()), ""]
    if len(profiles) > 1:
        most = max(profiles, key=lambda profile: profile.peak_bytes)
        lines.append(f"These are rank 0's. The highest peak is {format_bytes(most.peak_bytes)}, on rank {most.rank}.")
    return [*lines, *first.notes, f"The page is {first.files[-1]}, with the two tables beside it."]
