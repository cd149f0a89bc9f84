import time
from typing import Any

from onward import signals
from onward.cli.options import settings_command
from onward.settings.load import load_settings


@settings_command("train")
def command(config: str | None, flags: dict[str, Any]) -> int:
    """Train. The same command again carries on where it stopped.

    CONFIG is a flat YAML file with the same keys as the flags; flags win.
    """
    started = time.monotonic()
    with signals.catching():  # before torch, whose import takes seconds
        settings = load_settings(config, flags)
        from onward.launch.job import run_job

        run_job(settings, started)
    return 0
