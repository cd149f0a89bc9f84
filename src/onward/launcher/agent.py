"""Starts this machine's ranks, passes stop signals on, and waits for as long as their save takes.

It stands on the process layer of torch's elastic launcher. The agent above that layer would turn exit 75 into 1,
and kill ranks that are still saving 30 s after a signal.
"""

import contextlib
import dataclasses
import json
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing import resource_tracker
from pathlib import Path
from types import FrameType

import psutil
import torch
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, PContext, start_processes

from onward import atomic_io, console, signals, streams
from onward.errors import EXIT_FAILED, InputError
from onward.launcher.outcome import HOW_TO_RESUME, Outcome, job_outcome
from onward.launcher.rendezvous import Rendezvous
from onward.planner.hardware import choose_device, require_present, usable_threads
from onward.settings.schema import Settings
from onward.variables import with_variables

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 15.0  # after a failure, for the other ranks to end by themselves and record it
_NEWS_SECONDS = 3.0  # for another machine's launcher to announce why its ranks ended
_TORCH_LOGGERS = ("torch.distributed.elastic", "torch.multiprocessing.spawn")


def run_ranks(settings: Settings, work: Callable[[Settings], None]) -> None:
    _check_devices(settings)
    rendezvous = Rendezvous(settings)
    with tempfile.TemporaryDirectory(prefix="onward-ranks-") as scratch, _torch_silenced():
        outcomes = {rank: Path(scratch, f"{rank}.json") for rank in rendezvous.ranks}
        ranks = _start(rendezvous, scratch, [(work, settings, sys.orig_argv, path) for path in outcomes.values()])
        try:
            outcome = _watch(ranks, rendezvous, outcomes)
        finally:
            ranks.close(signal.SIGKILL)
    rendezvous.leave()
    outcome.take_effect()


def _check_devices(settings: Settings) -> None:
    device, _ = choose_device(settings)
    require_present(device)
    if device == "mps":
        raise InputError(
            "MPS has no collectives, so it runs one rank.", "Leave nproc_per_node out, or set device: cpu."
        )
    if device == "cuda" and settings.nproc_per_node > (count := torch.cuda.device_count()):
        raise InputError(
            f"nproc_per_node is {settings.nproc_per_node}, but this machine shows {count} GPU{'s' * (count != 1)}.",
            "Start at most one rank for each GPU, and check CUDA_VISIBLE_DEVICES.",
        )


@contextlib.contextmanager
def _torch_silenced() -> Iterator[None]:
    """It logs a traceback of its own for a dead rank."""
    loggers = [logging.getLogger(name) for name in logging.root.manager.loggerDict if name.startswith(_TORCH_LOGGERS)]
    were_disabled = {logger: logger.disabled for logger in loggers}
    for logger in loggers:
        logger.disabled = True
    try:
        yield
    finally:
        for logger, disabled in were_disabled.items():
            logger.disabled = disabled


def _start(rendezvous: Rendezvous, scratch: str, arguments: list[tuple[object, ...]]) -> PContext:
    threads = max(1, usable_threads() // len(rendezvous.ranks))
    variables = {
        # Here, because a rank has imported torch before it gets its own variables.
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads)),
        "TORCHELASTIC_SIGNALS_TO_HANDLE": "",  # torch's handlers raise, and would lose a stop that came just now
    }
    with signals.deferred():  # on its own, since its start ends the deferral
        resource_tracker.ensure_running()
    with signals.deferred(), with_variables(variables):
        return start_processes(
            name="onward",
            entrypoint=_rank,
            args=dict(enumerate(arguments)),
            envs=dict(enumerate(map(rendezvous.variables, rendezvous.ranks))),
            logs_specs=DefaultLogsSpecs(log_dir=scratch),
        )


def _rank(work: Callable[[Settings], None], settings: Settings, command: list[str], outcome_path: Path) -> None:
    """Runs one rank, and reports through a file. It never returns, since torch would keep the process waiting."""
    sys.orig_argv = command  # what the run records as the command that resumes it
    threading.Thread(target=_end_if_left_alone, daemon=True).start()
    with signals.catching():
        _count_ctrl_c_once()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOP_SIGNALS)
        try:
            work(settings)
            outcome = Outcome("done")
        except BaseException as error:
            outcome = Outcome.of(error, int(os.environ["RANK"]))
        partial = outcome_path.with_suffix(".part")
        # The folder is missing if the launcher has gone.
        with contextlib.suppress(FileNotFoundError), atomic_io.replacing(outcome_path, partial):
            partial.write_text(json.dumps(dataclasses.asdict(outcome)))
        signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS)
    signals.ignore()
    streams.flush()
    os._exit(0)  # an orderly exit may wait for ranks that have failed


def _end_if_left_alone() -> None:
    """When its launcher is killed, a rank saves and stops. One that has not joined yet would wait for the store."""
    if launcher := multiprocessing.parent_process():
        launcher.join()
        if not torch.distributed.is_initialized():
            os._exit(EXIT_FAILED)
        os.kill(os.getpid(), signal.SIGINT)  # as torch arranges on Linux alone


def _count_ctrl_c_once() -> None:
    """It arrives from the terminal and again from the launcher, which alone speaks of it and decides to give up."""
    remember = signal.getsignal(signal.SIGINT)

    def first_only(number: int, frame: FrameType | None) -> None:
        if callable(remember) and not signals.received():
            with console.silenced():
                remember(number, frame)

    signal.signal(signal.SIGINT, first_only)


def _watch(ranks: PContext, rendezvous: Rendezvous, paths: dict[int, Path]) -> Outcome:
    """After a failure all machines end alike, since a scheduler would take one exit 75 as a call to start again."""
    processes = dict(zip(paths, map(psutil.Process, ranks.pids().values()), strict=True))
    outcomes: dict[int, Outcome] = {}
    failures: list[Outcome] = []
    has_forwarded, deadline = False, float("inf")
    while time.monotonic() < deadline:
        alive = [rank for rank, process in processes.items() if _is_alive(process)]
        for rank in sorted(paths.keys() - outcomes.keys()):
            if paths[rank].exists():
                outcomes[rank] = Outcome(**json.loads(paths[rank].read_text()))
            elif rank not in alive:
                outcomes[rank] = _killed(rank)
            if rank in outcomes and outcomes[rank].is_failure:
                rendezvous.announce(outcomes[rank])
        failures = [outcomes[rank] for rank in sorted(outcomes) if outcomes[rank].is_failure]
        if failures or len(outcomes) < len(paths):
            failures += rendezvous.failures()
        if failures or len(outcomes) == len(paths):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if not alive:
            break
        if (name := signals.received()) and not has_forwarded:
            has_forwarded = True
            for rank in alive:
                with contextlib.suppress(psutil.NoSuchProcess):
                    processes[rank].send_signal(signal.Signals[name])
        time.sleep(_POLL_SECONDS)
    outcome = job_outcome(failures or list(outcomes.values()))
    return _explained(outcome, rendezvous) if outcome.kind == "lost" else outcome


def _explained(loss: Outcome, rendezvous: Rendezvous) -> Outcome:
    """A lost connection that no machine's failure explains is a fault of a machine or of the network."""
    time.sleep(_NEWS_SECONDS)
    outcome = job_outcome([loss, *rendezvous.failures()])
    return dataclasses.replace(outcome, kind="temporary") if outcome.kind == "lost" else outcome


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def _killed(rank: int) -> Outcome:
    return Outcome(
        "killed",
        f"Rank {rank} was killed, or crashed.",
        f"If memory ran out, lower memory_budget. {HOW_TO_RESUME}",
    )
