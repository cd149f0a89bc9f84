"""How much memory and processor time a process may have: the machine's, or what a container allows."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

# Totals differ by a few pages between boots, and between machines of one type.
_GRAIN = 256 * 2**20
_MARGIN_SHARE = 0.1


def host_total(root: Path = Path("/")) -> int:
    return min([psutil.virtual_memory().total, *_memory_limits(root)])


def less_margin(total: int) -> int:
    """The default budget. It comes from the total, never from what is free, so it is the same at every launch."""
    steady = total // _GRAIN * _GRAIN if total >= 8 * _GRAIN else total
    return int(steady * (1 - _MARGIN_SHARE))


def cpu_quota(root: Path = Path("/")) -> int | None:
    """In cores, rounded up."""
    quotas = []
    for folder, is_unified in _control_groups(root, "cpu"):
        names = ("cpu.max",) if is_unified else ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        with contextlib.suppress(OSError, ValueError):  # absent, or `max`
            quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
            if quota > 0:
                quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def _memory_limits(root: Path) -> Iterator[int]:
    for folder, is_unified in _control_groups(root, "memory"):
        for name in ("memory.max", "memory.high") if is_unified else ("memory.limit_in_bytes",):
            try:
                yield int((folder / name).read_text())
            except (OSError, ValueError):  # absent, or `max`
                continue


def _control_groups(root: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """This process's and all above it, since Slurm sets limits on a parent; each with whether it is of version 2."""
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, path in memberships:
        if controllers and controller not in controllers.split(","):
            continue
        group = PurePosixPath(path.lstrip("/"))
        for mount in dict.fromkeys((controller, controllers)) if controllers else ("",):  # as in cpu and cpu,cpuacct
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / mount / folder, not controllers
