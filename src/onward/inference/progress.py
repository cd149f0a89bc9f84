"""A progress bar on a terminal, and a line now and then elsewhere."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from onward import console, stages

# Is told how many rows have been done, and how many tokens, since it was last called.
Advance = Callable[[int, int], None]


@contextlib.contextmanager
def progress(label: str, total: int) -> Iterator[Advance]:
    """Tokens are shown too, since a batch of long replies ends its rows all at once."""
    rows = tokens = 0
    with _display(label, total) as show:

        def advance(more_rows: int, more_tokens: int) -> None:
            nonlocal rows, tokens
            rows, tokens = rows + more_rows, tokens + more_tokens
            show(rows, f"{rows:,} of {console.counted(total, 'row')}, {console.counted(tokens, 'token')}")

        advance(0, 0)
        yield advance


@contextlib.contextmanager
def _display(label: str, total: int) -> Iterator[Callable[[int, str], None]]:
    if console.is_silent() or not sys.stderr.isatty():
        with stages.stage(label) as stage:
            yield lambda _, figures: setattr(stage, "progress", figures)
        return
    columns = (TextColumn(label), BarColumn(bar_width=24), TextColumn("{task.description}"), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total)
        yield lambda rows, figures: bar.update(task, completed=rows, description=figures)
