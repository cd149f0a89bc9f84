import functools
import time
from typing import Any

from onward import signals, stages
from onward.cli.options import settings_command
from onward.launcher.launch import launch, refused_once
from onward.settings.load import load_settings
from onward.settings.schema import Settings


@settings_command("train")
def command(config: str | None, flags: dict[str, Any]) -> int:
    """Train a model. Run the same command again to resume where it stopped.

    CONFIG is a flat YAML file with the same keys as the flags; flags win.
    """
    started = time.monotonic()  # one clock for all processes of a machine, so the ranks count from here too
    with signals.catching():  # before torch, whose import takes seconds
        with refused_once():
            settings = load_settings(config, flags)
        launch(settings, functools.partial(_train, started))
    return 0


def _train(started: float, settings: Settings) -> None:
    with stages.importing():
        from onward.train.job import run_job

    run_job(settings, started)
