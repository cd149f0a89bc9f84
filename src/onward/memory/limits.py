"""How much memory a process may have: the machine's, less what a container allows."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

# Totals differ by a few pages between boots, and between machines of one type.
_GRAIN = 256 * 2**20
_MARGIN_SHARE = 0.1


def host_total(root: Path = Path("/")) -> int:
    return min([psutil.virtual_memory().total, *_container_limits(root)])


def less_margin(total: int) -> int:
    """The default budget. It comes from the total, never from what is free, so it is the same at every start."""
    steady = total // _GRAIN * _GRAIN if total >= 8 * _GRAIN else total
    return int(steady * (1 - _MARGIN_SHARE))


def _container_limits(root: Path) -> Iterator[int]:
    """Of this process's control group and all above it, in both versions: Slurm sets them on a parent."""
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, path in memberships:
        if controllers and "memory" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            for name in ("memory.limit_in_bytes",) if controllers else ("memory.max", "memory.high"):
                try:
                    yield int((mount / folder / name).read_text())
                except (OSError, ValueError):  # absent, or `max`
                    continue
