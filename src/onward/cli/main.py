"""The `onward` command."""

import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from onward import __version__, console
from onward.errors import OnwardError

EXIT_INTERRUPTED = 130

# Each is `command` in the module of its name.
COMMANDS = ("train", "data", "plan", "profile", "compare", "audit", "status", "verify", "export", "report")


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
    """Train language models: stop anywhere, carry on bit for bit, stay inside a memory budget.

    Exit codes: 0 done; 1 failed, or a check found a fault; 2 bad input or settings; 75 stopped early and saved.
    """


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    try:
        sys.exit(onward.main(arguments, prog_name="onward", standalone_mode=False))
    except OnwardError as error:
        console.error(str(error))
        sys.exit(error.exit_code)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        console.error("Interrupted.")
        sys.exit(EXIT_INTERRUPTED)
