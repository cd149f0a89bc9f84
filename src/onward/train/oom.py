"""Running out of memory in spite of the plan: a clear end, and a note that makes the next launch plan smaller."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path

import torch

from onward import atomic_io
from onward.console import format_bytes
from onward.engine.loop import Loop
from onward.engine.resume import ResumePoint
from onward.errors import OnwardError
from onward.planner.plan import Plan, Shortage
from onward.settings.schema import Settings, keys_tagged

# Hidden, so that a folder with nothing else still counts as empty. One for each rank, as any may run out.
_NOTE = ".out-of-memory-{rank}.json"
# Of the failures that have no type of their own: on a CPU, on MPS, and within cuBLAS or NCCL.
_SIGNS = ("can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


def earlier_shortage(folder: Path, settings: Settings) -> Shortage | None:
    """The latest shortage that a job of this size has met."""
    for path in sorted(folder.glob(_NOTE.format(rank="*")), key=lambda path: -path.stat().st_mtime_ns):
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            note = json.loads(path.read_bytes())
            if note["job"] == settings.model_dump(mode="json", include=set(keys_tagged("memory"))):
                return Shortage(**note["shortage"])
    return None


@contextlib.contextmanager
def noting_shortage(loop: Loop, point: ResumePoint, plan: Plan, settings: Settings) -> Iterator[None]:
    """Nothing is saved here: the step may be half applied."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and not any(s in str(error) for s in _SIGNS):
            raise
        job = settings.model_dump(mode="json", include=set(keys_tagged("memory")))
        note = atomic_io.json_bytes({"job": job, "shortage": dataclasses.asdict(Shortage.under(plan))})
        with atomic_io.writing(point.folder):
            atomic_io.replace_file(point.folder / _NOTE.format(rank=loop.world.rank), note)
        record = loop.launch.record if loop.has_begun else point.stored
        last = record.last_checkpoint if record else None
        kept = f"The checkpoint {last} is whole." if last else "There is no checkpoint yet."
        detail = str(error).strip().partition("\n")[0][:200] or repr(error)
        raise OnwardError(
            f"The {plan.choices.device} device ran out of memory after step {loop.clock.step}, under a plan for "
            f"{format_bytes(plan.peak)}: {detail}\n{kept}",
            "Run the same command again, and it plans smaller. If other programs use this memory, set memory_budget.",
        ) from None
