"""The ways in which onward ends early, each with its exit code."""

import importlib
from collections.abc import Sequence
from types import ModuleType

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_STOPPED = 75  # EX_TEMPFAIL in sysexits.h: try again


class OnwardError(Exception):
    """A failure that the message explains in full, so the command line shows no traceback."""

    exit_code = EXIT_FAILED
    is_on_all_ranks = False  # they have agreed on it, and so can still act together

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause}\n{remedy}" if remedy else cause)
        self.cause = cause
        self.remedy = remedy


class InputError(OnwardError):
    """Settings, data or a folder that cannot be used as they are. Trying again will not help."""

    exit_code = EXIT_BAD_INPUT


class TemporaryError(OnwardError):
    """A fault outside the job, such as an outage or a rate limit. The same command may work later."""

    exit_code = EXIT_STOPPED


class Stopped(SystemExit):
    """The run saved and stopped early. As a `SystemExit`, it skips the code that expects a finished model."""

    def __init__(self, reason: str = "stopped") -> None:
        super().__init__(EXIT_STOPPED)
        self.reason = reason


def raise_all(faults: Sequence[InputError]) -> None:
    """As one error with a line for each, if there are any."""
    if len(faults) > 1:
        raise InputError("\n".join(f"{fault.cause} {fault.remedy}".rstrip() for fault in faults)) from None
    if faults:
        raise faults[0] from None


def in_one_line(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:160]}"


def is_clean_exit(error: BaseException | None) -> bool:
    """Whether a block that ended with `error` ended well, as it does by `sys.exit(0)`."""
    return error is None or (isinstance(error, SystemExit) and not error.code)


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise InputError(
            f"{purpose} needs the package {package}, which could not be imported ({error}).",
            f'Install it with: pip install {package} (or, in a clone of onward: pip install ".[{extra}]")',
        ) from error
