from typing import Any

import click

from onward import console
from onward.cli.inference_options import ModelAndDataCommand, open_model
from onward.cli.options import json_option, print_json


@click.command("eval", cls=ModelAndDataCommand)
@click.option("--data", required=True, type=click.Path(), help="Held-out rows, in any dataset format.")
@click.option(
    "--eval-metrics",
    metavar="NAMES",
    multiple=True,
    help="Generate replies, and score them: exact_match, contains, number, json, or file.py:name.",
)
@click.option("--ref-model", metavar="MODEL", help="Read the rows as preferences, and measure them against this model.")
@json_option
def command(
    model: str, data: str, eval_metrics: tuple[str, ...], ref_model: str | None, as_json: bool, flags: dict[str, Any]
) -> None:
    """Score a model on held-out rows: its loss, its accuracy, and any metrics of its replies."""
    figures = open_model(model, flags).evaluate(data, eval_metrics, ref_model)
    if as_json:
        print_json(figures)
        return
    width = max(map(len, figures))
    for name, value in figures.items():
        click.echo(console.printable(f"{name:<{width}}  {'no row was scored' if value is None else f'{value:.4f}'}"))
