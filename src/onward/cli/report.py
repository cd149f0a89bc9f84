"""`onward report`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from onward import console, stages
from onward.cli.options import json_option, print_json
from onward.remote.reading import MirroredRun, mirror_address, reading

if TYPE_CHECKING:
    from onward.report.parse.run_log import RunLog


@click.command("report")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...", type=click.Path())
@click.option("--html", type=click.Path(dir_okay=False, path_type=Path), help="Write a page with charts to this file.")
@json_option
def command(paths: tuple[str, ...], html: Path | None, as_json: bool) -> None:
    """Summarise and plot runs and logs, from any trainer.

    A PATH is a run's folder or remote_dir, a log, a folder of logs or a glob. The format is told by the content.
    """
    from onward.report.summary import summarise
    from onward.report.terminal import as_text

    if html:
        from onward.report.html.page import check_page_path, write_summaries

        check_page_path(html, [Path(path) for path in paths])
    with stages.stage("Reading the logs"):
        summaries = summarise(run for path in paths for run in _read(path))
    for summary in summaries:
        for warning in summary.run.warnings:
            console.warn(f"{summary.run.name}: {warning}")
    if html:
        write_summaries(summaries, html)
        console.note(f"Wrote {html}")
    if as_json:
        print_json({"runs": [summary.as_json() for summary in summaries]})
    else:
        encoding = sys.stdout.encoding or "utf-8"
        click.echo(as_text(summaries).encode(encoding, "backslashreplace").decode(encoding))


def _read(path: str) -> list["RunLog"]:
    from onward.report.parse.read import read_runs

    def read_mirror(run: MirroredRun) -> list["RunLog"]:
        for fault in run.fetch_logs(with_completions=True):
            console.warn(f"{fault}.")
        run.require_record()
        return read_runs(run.folder)

    address = mirror_address(path)
    return reading(address, read_mirror) if address else read_runs(path)
