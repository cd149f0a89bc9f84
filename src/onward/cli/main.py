"""The `onward` command."""

import contextlib
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from onward import __version__, console, signals, streams
from onward.errors import OnwardError

EXIT_INTERRUPTED = 130

# Each is `command` in the module of its name.
COMMANDS = (
    *("train", "generate", "chat", "eval", "data", "plan", "profile", "compare", "audit"),
    *("status", "verify", "export", "report", "convert", "doctor"),
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"onward.cli.{cmd_name}").command
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, prog_name="onward")
def onward() -> None:
    """Train language models: stop anywhere, resume bit for bit, stay inside a memory budget.

    Exit codes: 0 done; 1 failed, or a check found a fault; 2 bad input or settings; 75 stopped early and saved,
    or met a fault that a retry may mend.
    """


@onward.result_callback()
@click.pass_context
def _check_output(ctx: click.Context, code: int | None) -> int | None:
    """A command whose results did not reach their file has failed. The results of `train` are in its folder."""
    lost = streams.lost_output()
    if lost and not code and ctx.invoked_subcommand != "train":
        raise OnwardError(f"Cannot write the results to stdout: {lost.strerror}.", "Send them to another file.")
    return code


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Without `arguments`, this is the whole process."""
    with signals.owning_process() if arguments is None else contextlib.nullcontext(), streams.forgiving():
        sys.exit(_exit_code(arguments))


def _exit_code(arguments: Sequence[str] | None) -> int:
    try:
        return onward.main(arguments, prog_name="onward", standalone_mode=False) or 0
    except OnwardError as error:
        console.error(str(error))
        return error.exit_code
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except (click.Abort, KeyboardInterrupt):
        console.error("Interrupted.")
        return EXIT_INTERRUPTED
