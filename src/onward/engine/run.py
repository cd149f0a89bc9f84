"""`Run`: exact stops and resumes for a custom training loop."""

import contextlib
import json
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import TracebackType
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import default_collate

from onward import console, signals
from onward.checkpoint.changes import differences
from onward.checkpoint.migration import restated_dataset
from onward.distributed.world import World, join_ranks
from onward.engine import rng
from onward.engine.dataloader import Clock, DatasetStream, MicroBatch, check_map_style
from onward.engine.dataset_fingerprint import describe_dataset
from onward.engine.directory import open_run_directory
from onward.engine.hooks import current_hooks
from onward.engine.launch import JobDescription
from onward.engine.loop import Loop, Observer
from onward.engine.microbatch import ByExamples
from onward.engine.resume import find_resume_point
from onward.engine.sampler import Sampler
from onward.engine.seeds import derive_seed
from onward.errors import InputError, Stopped
from onward.logs.trackers import make_trackers
from onward.settings.load import load_record_settings

_OTHER_WAY = 'Run(..., allow_changes="{keys}")'


class Run:
    """Keeps a training loop's state in `output_dir`, so that the same script resumes bit for bit after a stop.

    Within the block, SIGTERM, SIGUSR1 and Ctrl-C save after the current micro-batch and raise `onward.Stopped`.
    `config` holds the values that decide the result: a resume under other ones is refused, as under another
    seed, batch size or dataset, unless `allow_changes` names them. The other arguments are those of `onward train`.
    """

    def __init__(
        self,
        output_dir: str | os.PathLike[str],
        *,
        seed: int = 0,
        config: Mapping[str, Any] | None = None,
        logging_steps: float | Literal["epoch"] | None = None,
        save_steps: float | Literal["epoch"] = 0,
        save_minutes: float | None = None,
        save_total_limit: int = 3,
        keep_steps: float | Literal["epoch"] = 0,
        metric_for_best_model: str = "eval_loss",
        greater_is_better: bool | None = None,
        stop_at_step: int | None = None,
        time_limit: str | None = None,
        report_to: str | Sequence[str] = (),
        run_name: str | None = None,
        allow_changes: str | Sequence[str] = (),
        resume_from_checkpoint: str | os.PathLike[str] | None = None,
    ) -> None:
        self._options = load_record_settings(locals())
        if not isinstance(seed, int | np.integer):
            raise InputError(f"Run cannot take seed={seed!r}.", "Give a whole number.")
        self._seed, self._config = int(seed), dict(config or {})
        self._branch = None if resume_from_checkpoint is None else Path(resume_from_checkpoint).expanduser()
        if self._config.get("seed", seed) != seed:  # the script's own, which the run's would hide
            self._config["config.seed"] = self._config["seed"]
        self._exits = contextlib.ExitStack()
        self._open_loop: Loop | None = None
        self._clock: Clock | None = None  # outlives the block
        self._micro_batches: Iterator[MicroBatch] = iter(())

    def __enter__(self) -> "Run":
        self._clock = None
        started, hooks = time.monotonic(), current_hooks()
        options = hooks.options(self._options)
        with contextlib.ExitStack() as exits:
            exits.enter_context(signals.catching())
            if join_ranks(torch.cuda.is_available()):
                exits.push(_leave_ranks)
            world = World()
            exits.enter_context(console.silenced(not world.is_first))
            folder = Path(options.output_dir)
            directory = exits.enter_context(open_run_directory(folder, world, may_hold_other_files=True))
            point = find_resume_point(directory.path, world, self._branch)
            self._settings = _as_stored({**self._config, "seed": self._seed})
            found = differences(point.stored.settings, self._settings) if point.stored else {}
            self._point = point.accepting(found, options.allow_changes, _OTHER_WAY)
            rng.seed_all(derive_seed(self._seed, "weights"))
            loop = exits.enter_context(Loop(directory, self._point, options, self._seed, started, hooks))
            self._open_loop, self._exits = loop, exits.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        loop, self._open_loop = self._loop, None
        self._clock = loop.clock
        if error is not None:
            self._exits.__exit__(kind, error, trace)
            return
        with self._exits:
            if loop.is_in_closing_micro_batch:  # run.finish(), then break
                next(self._micro_batches, None)
            if not loop.reached_end:
                if loop.has_begun:
                    console.warn("The loop was left early, with no save. run.finish() saves and ends a run for good.")
            elif name := next(filter(None, loop.world.gather(signals.received())), None):
                # It came after the last micro-batch. Swallowing it would let the rest of the script run on.
                console.note(f"Stopped by {name} after the last step, which is saved. Run the same command to finish.")
                raise Stopped(name)

    @property
    def _loop(self) -> Loop:
        if self._open_loop is None:
            raise InputError("This Run is not open.", "Use it within `with onward.Run(...) as run:`.")
        return self._open_loop

    @property
    def step(self) -> int:
        """The steps done, over all launches. It can still be read after the block."""
        return (self._clock or self._loop.clock).step

    def track(self, **objects: Any) -> None:
        """Put these in every checkpoint and, on a resume, restore them at once.

        Modules, optimizers, tensors, random generators, dicts, and anything with `state_dict` and `load_state_dict`.
        """
        loop = self._loop
        is_first_optimizer = not any(loop.registry.of_kind(torch.optim.Optimizer))
        loop.track(objects)
        optimizer = next(loop.registry.of_kind(torch.optim.Optimizer), None)
        if optimizer is not None and is_first_optimizer:

            def log_learning_rate(*_: Any) -> None:
                loop.metrics_logger.add({"learning_rate": optimizer.param_groups[0].get("lr")}, 0)

            self._exits.callback(optimizer.register_step_pre_hook(log_learning_rate).remove)

    def batches(
        self,
        dataset: Any,
        *,
        batch_size: int,
        micro_batch_size: int | None = None,
        steps: int | None = None,
        epochs: float | None = None,
        count: Callable[[Any], Any] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        shuffle: bool = True,
        num_workers: int = 0,
        pin_memory: bool = False,
    ) -> Iterator[MicroBatch]:
        """The micro-batches of the whole run, `steps` or `epochs` long (default: one epoch), from where it stopped.

        `batch_size` counts a step's examples over all ranks. `count(example)` gives an example's targets, where
        the loss is a mean over those. Randomness in `dataset[i]` is seeded from the seed, the epoch and `i`.
        """
        loop = self._loop
        check_map_style(dataset)
        _check_sizes(batch_size=batch_size, micro_batch_size=micro_batch_size, steps=steps)
        if epochs is not None and (steps is not None or epochs <= 0):
            raise InputError("run.batches takes either steps or a positive number of epochs.", "Give one of them.")
        stored, order = self._point.stored, Sampler((len(dataset),), self._seed, shuffle=shuffle)
        batch_size, micro_batch_size = int(batch_size), micro_batch_size and int(micro_batch_size)
        data, by_content = describe_dataset(dataset, leave_out=loop.registry.objects.values())
        if stored and not by_content:
            console.note("Only the dataset's length is checked. Give it a `fingerprint` to have changes refused.")
        identity = {"data": data, "batch_size": batch_size, "shuffle": shuffle}
        found = differences(restated_dataset(stored, data), identity) if stored else {}
        point = self._point.accepting(found, loop.options.allow_changes, _OTHER_WAY)
        job = JobDescription(self._settings, identity, {"rounding": {"micro_batch_size": micro_batch_size}})
        if steps is None:
            end = math.ceil(round((epochs or 1) * order.size, 6))
            steps = loop.clock.step + order.steps_between(loop.cursor.position, end, batch_size)
        split, collate = loop.hooks.split(ByExamples(micro_batch_size)), collate_fn or default_collate
        stream = DatasetStream(dataset, order, batch_size, split, collate, count, num_workers, pin_memory)
        loop.begin(point, job, stream, int(steps), self._trackers)
        self._micro_batches = self._exits.enter_context(contextlib.closing(loop.micro_batches()))
        return self._micro_batches

    def _trackers(self, run_id: str) -> Sequence[Observer]:
        options = self._loop.options
        return make_trackers(options.report_to, self._loop.directory.path, run_id, options.run_name, self._settings)

    def reduce_gradients(self) -> None:
        """Sum the gradients over the ranks, once a step. With one rank, or under FSDP, there is nothing to do."""
        self._loop.registry.reduce_gradients()

    def log(self, **values: Any) -> None:
        """Add numbers or one-element tensors to the logs.

        `loss`, a micro-batch's mean, and names of your own are averaged by the micro-batches' weights.
        `tokens` is summed. Names that begin with `eval_` make an evaluation entry.
        """
        self._loop.log(values)
        if values.get("skipped_steps"):
            self._loop.skip_step()

    def observing(self) -> AbstractContextManager[None]:
        """A block that leaves the random state, the tracked modules' train mode and the training time as they were."""
        return self._loop.observing()

    def finish(self) -> None:
        """End the run for good after the current step, as for early stopping."""
        self._loop.finish()


def _leave_ranks(kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None) -> None:
    if error is None or isinstance(error, Stopped):  # after an error the others may be gone, and this would wait
        dist.destroy_process_group()


def _check_sizes(**sizes: Any) -> None:
    for name, size in sizes.items():
        if size is not None and (not isinstance(size, int | np.integer) or size < 1):
            raise InputError(f"run.batches cannot take {name}={size!r}.", "Give a positive whole number.")


def _plain(config: dict[str, Any]) -> Any:
    """With paths, devices and NumPy's numbers, which `vars(arguments)` often holds, as text and numbers."""

    def convert(value: Any) -> Any:
        if isinstance(value, os.PathLike | torch.device | torch.dtype):
            return str(value)
        if isinstance(value, np.generic | np.ndarray):
            return value.tolist()
        raise TypeError(f"it holds a {type(value).__name__}")

    return json.loads(json.dumps(config, default=convert))


def _as_stored(config: dict[str, Any]) -> dict[str, Any]:
    try:
        return {key: change.new for key, change in differences({}, _plain(config)).items()}
    except TypeError as error:
        raise InputError(f"Run cannot store its config: {error}.", "Give numbers, text, lists and dicts.") from None
