"""Turns the tasks of an `srun` step into ranks, or into launchers where there is one to a machine."""

import contextlib
import math
import os
import re

import psutil

from onward import console
from onward.errors import InputError
from onward.launcher.endpoint import Endpoint, loopback_variables
from onward.settings.schema import Settings

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch script and salloc's shell have step numbers too
_PORTS = range(20000, 30000)  # below those that Linux hands out by itself


def adopt(settings: Settings) -> Settings:
    """Sets the variables that torchrun would have set, or gives the settings this machine's place."""
    tasks = _tasks()
    if tasks == 1 or "WORLD_SIZE" in os.environ:
        return settings
    task = int(os.environ["SLURM_PROCID"])
    if task == 0 and _is_in_interactive_shell():
        console.note(f"This is the shell of srun --pty, so the step's other {tasks - 1} tasks are not taken as ranks.")
        os.environ["SLURM_STEP_NUM_TASKS"] = "1"  # for the ranks that this process starts, and the run's record
        return settings
    if settings.nnodes == tasks:
        return settings if settings.node_rank is not None else settings.model_copy(update={"node_rank": task})
    if settings.nproc_per_node * settings.nnodes not in (1, tasks):
        raise InputError(
            f"srun started {tasks} tasks, but nnodes is {settings.nnodes} and nproc_per_node "
            f"{settings.nproc_per_node}.",
            "Leave both out to make each task a rank, or start one task on each of nnodes machines.",
        )
    endpoint = Endpoint.parse(settings.rdzv_endpoint) if settings.rdzv_endpoint else _first_task()
    os.environ.update(
        RANK=str(task),
        WORLD_SIZE=str(tasks),
        LOCAL_RANK=os.environ.get("SLURM_LOCALID", "0"),
        LOCAL_WORLD_SIZE=str(_tasks_here(tasks)),
        MASTER_ADDR=endpoint.host,
        MASTER_PORT=str(endpoint.port),
        **loopback_variables(endpoint),
    )
    return settings


def _tasks() -> int:
    """A batch script has SLURM_NTASKS and SLURM_PROCID as well, although it is one process."""
    step = int(os.environ.get("SLURM_STEP_ID") or os.environ.get("SLURM_STEPID") or -1)
    if not 0 <= step < _FIRST_SPECIAL_STEP and "SLURM_STEP_NUM_TASKS" not in os.environ:
        return 1
    return int(os.environ.get("SLURM_STEP_NUM_TASKS") or os.environ.get("SLURM_NTASKS") or 1)


def _is_in_interactive_shell() -> bool:
    """`srun -n 4 --pty bash` counts four tasks, but only the first has a terminal, and the other shells have ended."""
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    process = psutil.Process()
    with contextlib.suppress(psutil.Error):
        ancestors = [parent.name() for parent in process.parents()]
        if "slurmstepd" in ancestors:
            # Not so for a task that is onward itself, nor for one of a later srun, which inherits the variable.
            return ancestors[0] != "slurmstepd" and process.terminal() is not None
    return True


def _tasks_here(tasks: int) -> int:
    """Reads a list with a count for each machine, such as `8(x2),4`."""
    listed = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE", "")
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", listed)
    counts = [int(count) for count, machines in groups for _ in range(int(machines or 1))]
    if sum(counts) == tasks:  # else the list is the allocation's, of which this step has a part
        return counts[int(os.environ.get("SLURM_NODEID", "0"))]
    return math.ceil(tasks / int(os.environ.get("SLURM_STEP_NUM_NODES") or os.environ.get("SLURM_NNODES") or 1))


def _first_task() -> Endpoint:
    hosts = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST", "")
    host = "127.0.0.1" if os.environ.get("SLURM_STEP_NUM_NODES") == "1" else first_host(hosts)
    # Steps that share a machine must not share a port.
    number = int(os.environ.get("SLURM_JOB_ID", "0")) * 101 + int(os.environ.get("SLURM_STEP_ID", "0"))
    if not (host := os.environ.get("MASTER_ADDR") or host):
        raise InputError("Slurm's variables do not name the first task's machine.", "Give it as rdzv_endpoint.")
    return Endpoint(host, int(os.environ.get("MASTER_PORT") or _PORTS[number % len(_PORTS)]))


def first_host(hosts: str) -> str:
    """The first name in a list such as `gpu[07-09,12],cpu3`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]
