"""Writes a trace as two tables and a page."""

import contextlib
import csv
import fcntl
import os
from collections.abc import Sequence
from pathlib import Path

from onward.console import printable
from onward.errors import InputError
from onward.ledger import Ledger
from onward.memory.page import trace_sections
from onward.memory.storage_tracker import KINDS, AllocationSite
from onward.memory.trace import MemoryTrace
from onward.report.html.page import write_page
from onward.report.html.parts import Section

TRACE, UTILIZATION, PAGE = NAMES = ("memory_trace.csv", "memory_utilization.csv", "report.html")


def file_of_rank(folder: Path, name: str, rank: int) -> Path:
    return folder / (name.replace(".", f".rank{rank}.") if rank else name)


def write_files(
    trace: MemoryTrace, folder: Path, rank: int, title: str = "Memory", sections: Sequence[Section] = ()
) -> None:
    """`sections` of the caller's own follow the chart."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _claim(folder, [file_of_rank(folder, name, rank).name for name in NAMES])
        _write_rows(trace, file_of_rank(folder, TRACE, rank))
        file_of_rank(folder, UTILIZATION, rank).write_text("".join(f"{live / 2**20}\n" for live in trace.samples))
    except OSError as error:
        raise InputError(
            f"The memory trace cannot be written to {folder}: {error.strerror}.", "Choose another folder."
        ) from None
    overview, *details = trace_sections(trace)
    write_page(title, [overview, *sections, *details], file_of_rank(folder, PAGE, rank))


def _claim(folder: Path, names: list[str]) -> None:
    """Ranks may write at once. Where the lock does not hold, the record may miss a name, which is only moved aside."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        with contextlib.suppress(FileNotFoundError):  # another machine has just replaced the record
            Ledger(folder).claim(*names)
    finally:
        os.close(descriptor)


def _write_rows(trace: MemoryTrace, to: Path) -> None:
    with to.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow([*AllocationSite._fields, "live_bytes", *KINDS])
        for (step, *words), counts in zip(trace.places, trace.by_kind, strict=True):
            table.writerow([step, *map(_as_text, words), counts.sum(), *counts.tolist()])


def _as_text(cell: str) -> str:
    """Modules and phases are named by users, and a spreadsheet would run a cell that begins like a formula."""
    return printable(f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t")) else cell)
