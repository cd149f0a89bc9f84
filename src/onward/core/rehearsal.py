"""How an audit steers a run, in this process or in one that it starts."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TypeVar

from onward.core.registry import Registry
from onward.core.split import Passes, Split
from onward.core.stream import Clock, MicroBatch, Stream
from onward.core.witness import Witness
from onward.core.world import World
from onward.errors import Stopped
from onward.settings.schema import RecordSettings

Options = TypeVar("Options", bound=RecordSettings)

VARIABLE = "ONWARD_REHEARSAL"


@dataclass
class Rehearsal:
    folder: str  # in place of the run's own
    stop_at: tuple[int, int] | None = None  # steps done, and passes of the next: save and stop there
    omit: tuple[str, ...] = ()  # names that a resume does not restore
    trace: str | None = None  # a folder for what each rank's witness sees
    steps: int | None = None  # leave without a save after this many, or at the run's last
    looks_around: bool = False  # also watch the script's variables, for state that is not tracked
    halves_steps: bool = False  # give a step of one pass two, so that there is a place within it

    def __post_init__(self) -> None:
        self._witness: Witness | None = None
        self._last_step: int | None = None

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def options(self, options: Options) -> Options:
        """The run's own, but for those that would touch its folder and trackers, or save and stop it elsewhere."""
        quiet = {"report_to": (), "stop_at_step": None, "time_limit": None}
        unsaved = {"save_steps": 0, "save_minutes": 0, "keep_steps": 0, "save_total_limit": 1} if self.trace else {}
        return options.model_copy(update={"output_dir": self.folder, **quiet, **unsaved})

    def stream(self, stream: Stream) -> Stream:
        return replace(stream, split=_Halved(stream.split)) if self.halves_steps else stream

    def before_first_pass(self, clock: Clock, registry: Registry, total_steps: int, seed: int, world: World) -> None:
        self._world = world
        self._last_step = None if self.steps is None else min(clock.step + self.steps, total_steps)
        if self.trace:
            self._witness = Witness(Path(self.trace), world.rank, registry, looks_around=self.looks_around)
            self._witness.see_start(clock, seed, world.size)

    def after_pass(self, clock: Clock, micro: MicroBatch, registry: Registry) -> bool:
        """True to save and stop here. The clock has already counted the pass."""
        stops = self.stop_at is not None and (clock.step, clock.passes) >= tuple(self.stop_at)
        ends = micro.last and self._last_step is not None and (clock.step >= self._last_step or clock.finished)
        if self._witness:
            self._witness.see_pass(clock, micro, with_state=micro.last or stops)
            if stops or ends:
                self._witness.close(keep_weights=ends)
        if ends:
            self._world.most(0)  # a launcher kills the other ranks as soon as one has left
            raise Stopped("the audit")  # so the script's code after the loop never takes this for a trained model
        return stops


@dataclass(frozen=True)
class _Halved:
    split: Split

    def __call__(self, indices: Sequence[int], ranks: int) -> Passes:
        passes = self.split(indices, ranks)
        if len(passes) > 1 or all(len(group) < 2 for group in passes[0]):
            return passes
        return [[group[start::2] for group in passes[0]] for start in (0, 1)]


_in_this_process: list[Rehearsal] = []


@contextlib.contextmanager
def steering(rehearsal: Rehearsal) -> Iterator[None]:
    _in_this_process.append(rehearsal)
    try:
        yield
    finally:
        _in_this_process.pop()


def current() -> Rehearsal | None:
    if _in_this_process:
        return _in_this_process[-1]
    return Rehearsal(**json.loads(os.environ[VARIABLE])) if VARIABLE in os.environ else None
