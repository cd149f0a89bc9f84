"""One rank's way from settings to a written profile."""

import contextlib
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from onward import atomic_io
from onward.distributed.world import World
from onward.errors import InputError
from onward.ledger import Ledger
from onward.memory.output import NAMES, file_of_rank, write_files
from onward.profile.steps import trace_steps
from onward.profile.summary import Profile, beside_the_plan, summarise
from onward.settings.schema import Settings
from onward.train.job import open_job
from onward.train.ranks import joined_world

FOLDER = "profile"

# Nothing that saves, stops or reaches a tracker. The run's length stays, since the plan may rest on it.
_ONLY_STEPS = {
    "compile": False,
    "resume_from_checkpoint": None,
    "remote_dir": None,
    "save_steps": 0,
    "save_minutes": 0,
    "keep_steps": 0,
    "stop_at_step": None,
    "time_limit": None,
    "report_to": (),
    "callbacks": (),
    "early_stopping_patience": None,
    "load_best_model_at_end": False,
    "metric_for_best_model": "eval_loss",
}


def profile_job(settings: Settings, steps: int) -> list[Profile]:
    """Write each rank's files. Gives the profiles of all ranks on the first, and none on the others."""
    folder = Path(settings.output_dir) / FOLDER
    only_steps = settings.model_copy(update=_ONLY_STEPS)
    with joined_world(only_steps) as world:
        with _scratch_in(folder, world) as scratch:
            in_scratch = only_steps.model_copy(update={"output_dir": scratch})
            # The progress bar would show the speed of traced steps, and the time left for the whole run.
            with open_job(in_scratch, time.monotonic(), shows_progress=False) as job:
                assert job is not None  # a new folder holds no complete run
                tracer = trace_steps(job, steps)
                trace, profile = summarise(job, tracer, folder, may_compile=settings.compile is not False)
        world.on_rank0(lambda: _claim_files(folder, world.size))
        profiles = world.gather(profile)
        title = f"Memory of {settings.model}" + (f", rank {world.rank} of {world.size}" if world.size > 1 else "")
        world.on_all(lambda: write_files(trace, folder, world.rank, title, beside_the_plan(profile, profiles)))
        return profiles if world.is_first else []


@contextlib.contextmanager
def _scratch_in(folder: Path, world: World) -> Iterator[str]:
    """Within output_dir, which is the one place that all ranks are sure to share."""

    def make() -> str:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            return Path(tempfile.mkdtemp(prefix=".scratch-", dir=folder)).name
        except OSError as error:
            raise InputError(f"{folder} cannot be written: {error.strerror}.", "Choose another output_dir.") from None

    scratch = folder / world.on_rank0(make)
    try:
        yield str(scratch)
    finally:
        if world.is_first:
            shutil.rmtree(scratch, ignore_errors=True)
            with contextlib.suppress(OSError):
                folder.rmdir()  # only if it is empty


def _claim_files(folder: Path, ranks: int) -> None:
    """Those of an earlier profile with more ranks go."""
    ledger, names = Ledger(folder), {file_of_rank(folder, name, rank).name for name in NAMES for rank in range(ranks)}
    with atomic_io.writing(folder):
        folder.mkdir(exist_ok=True)
        ledger.remove(*ledger.names() - names)
        ledger.claim(*names)
