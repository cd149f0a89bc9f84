"""The report as one HTML file, with no scripts and nothing to fetch."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

import jinja2
import numpy as np

from onward.console import printable
from onward.errors import InputError
from onward.logs.read import read_runs
from onward.report.drawing import bar_lengths, draw_areas, draw_lines
from onward.report.parts import Section
from onward.report.sections import standard_sections
from onward.report.summary import Summary, summarise


def write_report(paths: Sequence[Path], to: Path, sections: Sequence[Section] = (), title: str = "") -> list[Summary]:
    """Read the logs and write their page. `sections` of the caller's own follow the findings."""
    summaries = summarise(run for path in paths for run in read_runs(path))
    write_summaries(summaries, to, sections, title)
    return summaries


def write_summaries(summaries: Sequence[Summary], to: Path, sections: Sequence[Section] = (), title: str = "") -> None:
    with np.errstate(all="ignore"):
        findings, *others = standard_sections(summaries)
    title = title or (summaries[0].run.name if len(summaries) == 1 else f"{len(summaries)} runs")
    write_page(title, [findings, *sections, *others], to)


def write_page(title: str, sections: Sequence[Section], to: Path) -> None:
    """A reader of `to` sees the old page or the new one, never a part."""
    page = render_page(title, sections)
    unfinished = to.with_name(f".{to.name}.{os.getpid()}")
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        try:
            unfinished.write_text(page, encoding="utf-8")
            unfinished.replace(to)
        finally:
            unfinished.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{to} cannot be written: {error.strerror}.", "Choose another place for the page.") from None


def render_page(title: str, sections: Sequence[Section]) -> str:
    with np.errstate(all="ignore"):
        return printable(_template().render(title=title, sections=sections))


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("onward.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["kind"] = lambda part: type(part).__name__
    environment.globals.update(draw_lines=draw_lines, draw_areas=draw_areas, bar_lengths=bar_lengths)
    return environment.get_template("page.html")
