"""An exception in the user's code, as a message with their file and line."""

import functools
import site
import sysconfig
import traceback
from pathlib import Path

from onward.errors import OnwardError, TemporaryError

_MOST_CALLERS = 4


class UserCodeError(OnwardError):
    """The user's code raised an exception, or gave something that cannot be used."""


class TemporaryUserCodeError(UserCodeError, TemporaryError):
    """It raised `onward.TemporaryError`, and so asks for exit 75."""


@functools.cache
def _library_folders() -> tuple[Path, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return (Path(__file__).resolve().parents[1], *(Path(folder).resolve() for folder in folders))


@functools.cache
def is_library(file: str) -> bool:
    """Whether the file is Python's, onward's or an installed package's."""
    return file.startswith("<frozen") or any(Path(file).resolve().is_relative_to(one) for one in _library_folders())


def describe(error: BaseException, home: str | None = None) -> str:
    """The exception, and the user's lines that led to it, innermost first. `home` is the file that was called."""
    frames = [
        (frame.filename, frame.lineno, frame.line)
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename == home or not is_library(frame.filename)
    ]
    text = error.cause if isinstance(error, OnwardError) else str(error)
    if isinstance(error, SyntaxError) and error.filename:
        frames.append((error.filename, error.lineno, error.text))
        text = error.msg
    what = text if isinstance(error, OnwardError) else f"{type(error).__name__}: {text}".removesuffix(": ")
    lines = [what]
    for depth, (file, number, source) in enumerate(frames[::-1][: _MOST_CALLERS + 1]):
        place = f"  {'called from' if depth else 'at'} {file}, line {number}"
        lines.append(f"{place}: {source.strip()}" if source else place)
    return "\n".join(lines)


def is_out_of_memory(error: BaseException) -> bool:
    """That is the plan's matter wherever it strikes. torch's class goes by its name, since torch is not imported."""
    return isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
