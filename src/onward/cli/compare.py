import dataclasses
import time
from typing import TYPE_CHECKING, Any

import click

from onward import console, signals, stages
from onward.cli.options import json_option, print_json, settings_command
from onward.errors import EXIT_FAILED, EXIT_STOPPED
from onward.settings.load import load_settings

if TYPE_CHECKING:
    from onward.report.html.parts import Table


@settings_command("compare")
@click.option(
    "--methods",
    default="bp,bp_checkpoint,fmad,zo",
    show_default=True,
    metavar="LIST",
    help="The methods to run. Give one a learning rate of its own with @, as in bp,zo,zo@1e-3.",
)
@click.option("--seeds", metavar="LIST", help="Run each method once for each seed, such as 0,1,2, and show the spread.")
@click.option("--no-cosine", is_flag=True, help="Leave out the cosine, which needs the memory of a backward pass.")
@json_option
def command(
    config: str | None, flags: dict[str, Any], methods: str, seeds: str | None, no_cosine: bool, as_json: bool
) -> int:
    """Run gradient methods side by side, from the same weights and on the same batches.

    It writes metrics.csv and report.html in output_dir/compare. The same command again resumes where it stopped.
    """
    started = time.monotonic()
    with signals.catching():
        settings = load_settings(config, flags)
        with stages.importing():
            from onward.compare.experiment import compare
            from onward.compare.summary import table_of
            from onward.compare.trials import comparison_folder, make_trials

        folder = comparison_folder(settings)
        comparison = compare(make_trials(settings, methods, seeds), folder, started, with_cosine=not no_cosine)
    if as_json:
        summaries = list(map(dataclasses.asdict, comparison.summaries))
        print_json({"status": comparison.status, "methods": summaries, "sentences": comparison.sentences})
    elif comparison.summaries:
        click.echo(
            console.printable("\n".join(["", *_aligned(table_of(comparison.summaries)), "", *comparison.sentences]))
        )
    if comparison.summaries:
        console.note(f"metrics.csv and report.html are in {folder}.")
    if comparison.stopped_by:
        console.note(f"The comparison was stopped by {comparison.stopped_by}. Run the same command to resume.")
        return EXIT_STOPPED
    return EXIT_FAILED if comparison.failures else 0


def _aligned(table: "Table") -> list[str]:
    rows = [list(map(str, row)) for row in (table.header, *table.rows)]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
