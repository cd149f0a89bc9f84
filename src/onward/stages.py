"""Shows that slow work is going on: as a line that ticks on a terminal, and as a line now and then in a log."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from onward import console

_QUIET_SECONDS = 1.0  # a stage that is over sooner leaves no line in a log
_FIRST_PAUSE_SECONDS = 10.0  # between lines. It doubles, so that an hour's download does not fill the log.
_LONGEST_PAUSE_SECONDS = 60.0
_TICK_SECONDS = 0.25
_BAR_WIDTH = 16

_open: list["Stage"] = []  # only the innermost shows
_status_lines: list[Callable[[str], None]] = []


@dataclass
class Stage:
    label: str
    has_own_bars: bool
    progress: str = ""  # the work sets this, as in "1,200 tokens so far"
    began: float = field(default_factory=time.monotonic)
    next_line: float = _QUIET_SECONDS  # in seconds from its beginning
    display: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    def __str__(self) -> str:
        elapsed = console.format_duration(self.seconds) if self.seconds >= 2 * _QUIET_SECONDS else ""
        return console.printable(f"{self.label}... {', '.join(filter(None, [elapsed, self.progress]))}".rstrip())


@contextlib.contextmanager
def stage(label: str, *, at_once: bool = False, has_own_bars: bool = False) -> Iterator[Stage]:
    """Stages nest. One that `has_own_bars` leaves a terminal to the bars of the library that does the work."""
    current = Stage(label, has_own_bars, next_line=0.0 if at_once else _QUIET_SECONDS)
    # The other ranks are silenced only once they have joined.
    if console.is_silent() or os.environ.get("RANK", "0") != "0":
        yield current
        return
    outer = _open[-1] if _open else None
    if outer:
        outer.display.close()
    _open.append(current)
    try:
        with current.display:
            _show(current)
            yield current
    finally:
        _open.pop()
        if outer:
            # Time spent in the inner stage does not make the outer one slow.
            outer.next_line += current.seconds
            _show(outer)


@contextlib.contextmanager
def counted_stage(label: str, rows: int) -> Iterator[Callable[[int], None]]:
    """With a bar and the time left. Gives a function that is told of each further number of rows that are done."""
    done = 0
    with stage(label) as current:

        def advance(more: int) -> None:
            nonlocal done
            done += more
            bar = ("#" * (_BAR_WIDTH * done // rows)).ljust(_BAR_WIDTH, "-")
            left = console.format_duration(current.seconds * (rows - done) / done)
            current.progress = f"[{bar}] {done:,} of {console.counted(rows, 'row')}, {left} left"

        yield advance


def importing(libraries: str = "PyTorch and transformers") -> contextlib.AbstractContextManager[Stage]:
    """The first thing that a command shows. It cannot wait, since loading a library holds up the other threads."""
    return stage(f"Importing {libraries}", at_once="torch" not in sys.modules)


@contextlib.contextmanager
def shown_by(status_line: Callable[[str], None]) -> Iterator[None]:
    """For a progress bar, which has the terminal to itself. It is given a stage's text, and "" at the stage's end."""
    _status_lines.append(status_line)
    try:
        yield
    finally:
        _status_lines.remove(status_line)


def _show(current: Stage) -> None:
    """Until its `display` is closed."""
    display = current.display
    if _status_lines:
        status_line = _status_lines[-1]
        display.callback(status_line, "")
        display.enter_context(_ticking(lambda: status_line(str(current))))
    elif not _is_terminal():
        _note_if_due(current)
        display.enter_context(_ticking(lambda: _note_if_due(current)))
    elif not current.has_own_bars:
        display.enter_context(_spinning(current)).refresh()


def _spinning(current: Stage) -> Live:
    screen = Console(stderr=True, soft_wrap=True)  # so that a path in a message can be copied whole
    spinner = Spinner("dots" if screen.encoding.startswith("utf") else "line")

    def line() -> Spinner | Text:
        if current.seconds < min(_TICK_SECONDS, current.next_line):  # a quick stage would only flicker
            return Text(" ")
        text = Text(str(current))
        text.truncate(screen.width - 3, overflow="ellipsis")
        spinner.update(text=text)
        return spinner

    return Live(console=screen, get_renderable=line, refresh_per_second=8, transient=True, redirect_stdout=False)


def _is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty() and not Console(stderr=True).is_dumb_terminal


def _note_if_due(current: Stage) -> None:
    seconds = current.seconds
    if seconds >= current.next_line:
        current.next_line = seconds + min(max(seconds, _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
        console.note(str(current))


@contextlib.contextmanager
def _ticking(tick: Callable[[], None]) -> Iterator[None]:
    done = threading.Event()

    def run() -> None:
        while not done.wait(_TICK_SECONDS):
            tick()

    thread = threading.Thread(target=run, name="onward-stage", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
