"""How an audit steers a run, in this process or in one that it starts."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from onward.audit.recorder import Recorder
from onward.checkpoint.registry import Registry
from onward.distributed.world import World
from onward.engine.dataloader import Clock, MicroBatch
from onward.engine.hooks import VARIABLE, LoopHooks, Options
from onward.engine.microbatch import BatchSplitter, MicroBatchPlan
from onward.errors import Stopped


@dataclass
class AuditHooks(LoopHooks):
    folder: str  # in place of the run's own
    stop_at: tuple[int, int] | None = None  # steps done, and micro-batches of the next: save and stop there
    omit: tuple[str, ...] = ()  # names that a resume does not restore
    trace: str | None = None  # a folder for what each rank's recorder sees
    steps: int | None = None  # leave without a save after this many, or at the run's last
    watches_variables: bool = False  # also watch the script's variables, for state that is not tracked
    halves_steps: bool = False  # split a step of one micro-batch in two, so that it can stop within the step

    def __post_init__(self) -> None:
        self._recorder: Recorder | None = None
        self._last_step: int | None = None
        self.writes_report, self.may_redo_steps = not self.trace, False

    def as_variables(self) -> dict[str, str]:
        """For the environment of a process that is to run with these hooks."""
        return {VARIABLE: json.dumps({"class": f"{__name__}:{type(self).__name__}", "arguments": asdict(self)})}

    def options(self, options: Options) -> Options:
        """The run's own, but for those that would touch its folder and trackers, or save and stop it elsewhere."""
        quiet = {"report_to": (), "stop_at_step": None, "time_limit": None, "remote_dir": None}
        unsaved = {"save_steps": 0, "save_minutes": 0, "keep_steps": 0, "save_total_limit": 1} if self.trace else {}
        return options.model_copy(update={"output_dir": self.folder, **quiet, **unsaved})

    def split(self, split: BatchSplitter) -> BatchSplitter:
        return _Halved(split) if self.halves_steps else split

    def restores(self, name: str) -> bool:
        return name not in self.omit

    def before_training(self, clock: Clock, registry: Registry, total_steps: int, seed: int, world: World) -> None:
        self._world = world
        self._last_step = None if self.steps is None else min(clock.step + self.steps, total_steps)
        if self.trace:
            self._recorder = Recorder(Path(self.trace), world.rank, registry, watches_variables=self.watches_variables)
            self._recorder.see_start(clock, seed, world.size)

    def after_micro_batch(self, clock: Clock, micro: MicroBatch, registry: Registry) -> bool:
        stops = self.stop_at is not None and (clock.step, clock.passes) >= tuple(self.stop_at)
        ends = micro.last and self._last_step is not None and (clock.step >= self._last_step or clock.finished)
        if self._recorder:
            self._recorder.see_micro_batch(clock, micro, with_state=micro.last or stops)
            if stops or ends:
                self._recorder.close(keep_weights=ends)
        if ends:
            self._world.all_max(0)  # a launcher kills the other ranks as soon as one has left
            raise Stopped("the audit")  # so the script's code after the loop never takes this for a trained model
        return stops


@dataclass(frozen=True)
class _Halved:
    split: BatchSplitter

    def __call__(self, lengths: Sequence[int], ranks: int) -> MicroBatchPlan:
        plan = self.split(lengths, ranks)
        if len(plan) > 1 or all(len(group) < 2 for group in plan[0]):
            return plan
        return [[group[start::2] for group in plan[0]] for start in (0, 1)]
