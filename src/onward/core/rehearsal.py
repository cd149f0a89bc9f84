"""How an audit steers a run, in this process or in one that it starts."""

import json
import os
from dataclasses import dataclass
from typing import TypeVar

from onward.core.registry import Registry
from onward.core.stream import Clock, MicroBatch
from onward.settings.schema import RecordSettings

Options = TypeVar("Options", bound=RecordSettings)

VARIABLE = "ONWARD_REHEARSAL"


@dataclass
class Rehearsal:
    folder: str  # in place of the run's own
    stop_at: tuple[int, int] | None = None  # steps done, and passes of the next
    omit: tuple[str, ...] = ()  # names that a resume does not restore

    def options(self, options: Options) -> Options:
        """The run's own, but for those that would touch its folder and trackers or stop it elsewhere."""
        update = {"output_dir": self.folder, "report_to": (), "stop_at_step": None, "time_limit": None}
        return options.model_copy(update=update)

    def before_first_pass(self, registry: Registry, total_steps: int) -> None:
        pass

    def after_pass(self, clock: Clock, micro: MicroBatch, registry: Registry) -> bool:
        """True to save and stop here. The clock has already counted the pass."""
        return self.stop_at is not None and (clock.step, clock.passes) >= tuple(self.stop_at)


def current() -> Rehearsal | None:
    return Rehearsal(**json.loads(os.environ[VARIABLE])) if VARIABLE in os.environ else None
