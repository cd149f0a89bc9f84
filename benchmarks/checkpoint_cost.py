"""What checkpoints cost: a save against a plain write, the peak memory, and the time to resume.

    python benchmarks/checkpoint_cost.py --model HuggingFaceTB/SmolLM2-135M

Each measurement drives the real engine, with AdamW, in a process of its own. It needs room for two checkpoints.
"""

import argparse
import contextlib
import dataclasses
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

LATE_STEP = 1_000_000
LOG_ENTRIES = 1000  # what a long run logs by default
BLOCK_BYTES = 16 * 2**20


@contextlib.contextmanager
def opened(settings: dict[str, Any]) -> Iterator[Any]:
    from onward import console
    from onward.settings.load import load_settings
    from onward.train.job import open_job

    with console.silenced(), open_job(load_settings(None, settings), time.monotonic()) as job:
        yield job


def train_steps(job: Any, steps: int) -> None:
    """Returns between two steps, where a save is allowed."""
    from onward.errors import Stopped

    loop, trainer = job.trainer.loop, job.trainer
    goal, settle = loop.clock.step + steps, loop._settle

    def leave_at_goal(*, at_boundary: bool) -> None:
        if loop.clock.step == goal:
            raise Stopped
        settle(at_boundary=at_boundary)

    loop._settle = leave_at_goal
    with contextlib.suppress(Stopped):
        trainer.train()
    loop._settle = settle


def plain_write(path: Path, size: int) -> float:
    block = memoryview(os.urandom(min(BLOCK_BYTES, size)))
    began = time.perf_counter()
    with path.open("wb") as file:
        for start in range(0, size, len(block)):
            file.write(block[: size - start])
        file.flush()
        os.fsync(file.fileno())
    return time.perf_counter() - began


def train_and_save(settings: dict[str, Any], repeats: int) -> dict[str, Any]:
    from onward.checkpoint.manifest import list_checkpoints
    from onward.checkpoint.run_dir import size_of
    from onward.engine.environment import peak_resident_bytes
    from onward.ledger import Ledger

    with opened(settings) as job:
        loop = job.trainer.loop
        train_steps(job, 2)
        training_peak, saves, writes = peak_resident_bytes(), [], []
        loop.save()
        saving_peak, (checkpoint,) = peak_resident_bytes(), list_checkpoints(loop.directory.path)
        size, plain = size_of(checkpoint), loop.directory.path / "plain"
        for _ in range(repeats):  # in turns, and each after a removal, since a disk's speed drifts
            checkpoint.remove(Ledger(loop.directory.path))
            loop._checkpointer._newest = None
            os.sync()
            writes.append(plain_write(plain, size))
            plain.unlink()
            os.sync()
            began = time.perf_counter()
            loop.save()
            saves.append(time.perf_counter() - began)
    return {"bytes": size, "saves": saves, "writes": writes, "training": training_peak, "saving": saving_peak}


def resume(settings: dict[str, Any], then_jump: bool) -> dict[str, Any]:
    """The time runs from the settings to the first batch, imports left out."""
    import transformers.models.llama.modeling_llama  # noqa: F401

    import onward.train.job  # noqa: F401
    from onward.engine.environment import peak_resident_bytes

    began = time.perf_counter()
    with opened(settings) as job:
        loop = job.trainer.loop
        with contextlib.closing(loop.micro_batches()) as micro_batches:
            step = next(micro_batches).step - 1
        seconds = time.perf_counter() - began
        if then_jump:
            train_steps(job, 2)
            peak = peak_resident_bytes()
            jump_ahead(loop, settings["batch_size"])
    return {"step": step, "seconds": seconds, "peak": peak if then_jump else None}


def jump_ahead(loop: Any, batch_size: int) -> None:
    """Save as a run would after a million steps, which no benchmark can wait for: its clock, cursor and log."""
    last, every = loop.metrics_logger.entries[-1], LATE_STEP // LOG_ENTRIES
    loop.metrics_logger.entries = [
        dataclasses.replace(last, values={**last.values, "step": step}, walltime=step * last.walltime)
        for step in range(every, LATE_STEP + 1, every)
    ]
    loop.clock.step = LATE_STEP
    loop.launch.update(step=LATE_STEP)
    loop.cursor.position = LATE_STEP * batch_size
    loop.save()


def in_new_process(work: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--repeats", type=int, default=3, help="of the save and of the plain write")
    parser.add_argument("--folder", help="on the disk to measure; default: the temporary one")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        folder = Path(name)
        rows = [{"text": " ".join(f"{n} times {k} is {n * k}." for k in range(10))} for n in range(64)]
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        settings = {
            "model": arguments.model,
            "data": str(folder / "rows.jsonl"),
            "output_dir": str(folder / "run"),
            "max_length": 128,
            "batch_size": 4,
            "max_steps": 2 * LATE_STEP,
            "logging_steps": 1,
            "save_total_limit": 1,
            "compile": False,
        }
        first = in_new_process(train_and_save, settings, arguments.repeats)
        early, late = in_new_process(resume, settings, True), in_new_process(resume, settings, False)
    save, write = statistics.median(first["saves"]), statistics.median(first["writes"])
    print(f"{arguments.model}: a checkpoint of {first['bytes'] / 2**20:,.1f} MiB")
    for label, key, median in (("save", "saves", save), ("plain write and fsync", "writes", write)):
        print(f"{label}: {median:.3f} s (median of {', '.join(f'{seconds:.3f}' for seconds in first[key])})")
    print(f"save / plain write: {save / write:.2f} (target: at most 1.3)")
    print(f"peak resident memory of training: {first['training'] / 2**20:,.0f} MiB")
    for label, peak in (("with a save", first["saving"]), ("after a resume", early["peak"])):
        print(f"  {label}: {peak / 2**20:,.0f} MiB, {peak / first['training'] - 1:+.1%} (target: at most +5%)")
    for result in (early, late):
        print(f"resume at step {result['step']:,}: {result['seconds']:.2f} s")


if __name__ == "__main__":
    main()
