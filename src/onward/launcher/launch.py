"""Runs a command's work on every rank that the settings ask for."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator

from onward import console, signals, stages
from onward.errors import InputError
from onward.launcher import slurm
from onward.settings.schema import Settings

RankWork = Callable[[Settings], None]

_FIRST_RANKS_LEAD_SECONDS = 2.0  # to print the error, since the first exit makes torchrun end all ranks


def launch(settings: Settings, work: RankWork) -> None:
    """Call `work(settings)` on each rank, and end as the ranks did: by returning, by `Stopped`, or by their error.

    `work` travels to new processes, so it is a module-level function or a `functools.partial` of one.
    """
    with signals.catching():
        settings = slurm.adopt(settings)
        wanted, present = settings.nproc_per_node * settings.nnodes, int(os.environ.get("WORLD_SIZE", "1"))
        if present > 1:
            if wanted not in (1, present):
                raise InputError(
                    f"nproc_per_node and nnodes ask for {wanted} ranks, but this process is already one of {present}.",
                    "Leave them out under torchrun and srun, or run onward itself in place of torchrun.",
                )
            with stages.importing("PyTorch"):
                from onward.launcher.outcome import reported_once

            with reported_once():
                work(settings)
        elif wanted > 1:
            with stages.importing("PyTorch"):
                from onward.launcher.agent import run_ranks

            console.note(f"Starting {console.counted(settings.nproc_per_node, 'rank')} on this machine.")
            run_ranks(settings, work)
        else:
            work(settings)


@contextlib.contextmanager
def refused_once() -> Iterator[None]:
    """For reading the command line, which torchrun and srun give to all ranks of a machine alike."""
    try:
        yield
    except InputError as error:
        place = os.environ.get("LOCAL_RANK" if "TORCHELASTIC_RUN_ID" in os.environ else "SLURM_LOCALID", "0")
        if place == "0":
            raise
        time.sleep(_FIRST_RANKS_LEAD_SECONDS)
        raise SystemExit(error.exit_code) from None
