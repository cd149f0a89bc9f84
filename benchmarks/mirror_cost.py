"""What a mirror costs a job in time and memory, with the job on one core and a MinIO server on another.

    make minio && python benchmarks/mirror_cost.py

A Llama of 25 million parameters trains from scratch, with and without `remote_dir`, each time in a new process. The
timed steps follow a save and have another in their middle, so that the job saves far more often than by default.
The uploads share the job's one core. It needs Linux, and two cores that do nothing else.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import object_store

MODEL = {
    "model_type": "llama",
    "vocab_size": 260,
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_hidden_layers": 6,
    "num_attention_heads": 8,
}
WARM_STEPS = 2


def measure(folder: Path, address: str | None, interval: int, core: int) -> dict[str, float]:
    os.sched_setaffinity(0, {core})
    from onward import console
    from onward.checkpoint.manifest import list_checkpoints
    from onward.checkpoint.run_dir import size_of
    from onward.engine.environment import peak_resident_bytes
    from onward.remote.progress import read_link
    from onward.settings.load import load_settings
    from onward.train.job import open_job

    settings = {"model": folder / "model", "data": folder / "text.txt", "tokenizer": "bytes"}
    settings |= {"from_scratch": True, "max_length": 256, "batch_size": 4, "precision": "fp32", "compile": False}
    settings |= {"device": "cpu", "max_steps": 1000, "save_minutes": 0, "remote_dir": address}
    with tempfile.TemporaryDirectory(dir=folder) as name, console.silenced():
        run = Path(name)
        with open_job(load_settings(None, settings | {"output_dir": run}), time.monotonic()) as job:
            trainer, batches = job.trainer, job.trainer.loop.micro_batches()
            for micro in batches:
                done = micro.step - 1 - WARM_STEPS
                if micro.first and done == 0:
                    began = time.perf_counter(), time.process_time(), time.thread_time()
                if micro.first and done == 2 * interval:
                    break
                trainer.accumulate(micro)
                if micro.last:
                    trainer.update(micro.step)
                    if done + 1 in (0, interval):
                        trainer.loop.request_save()
            wall, process, thread = time.perf_counter(), time.process_time(), time.thread_time()
            batches.close()
            newest = list_checkpoints(run)[-1]
            if address and read_link(run).checkpoint != newest.name:
                sys.exit("The second upload outlasted the timed steps. Raise --interval.")
        return {
            "seconds": wall - began[0],
            "cpu_seconds_of_other_threads": (process - began[1]) - (thread - began[2]),
            "peak_mib": peak_resident_bytes() / 2**20,
            "checkpoint_mib": size_of(newest) / 2**20,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--interval", type=int, default=15, help="steps between saves")
    parser.add_argument("--rounds", type=int, default=2, help="of which each figure is the median")
    options = parser.parse_args()
    if not object_store.find_minio():
        sys.exit("Run `make minio` first.")
    own, other = sorted(os.sched_getaffinity(0))[:2]
    figures: dict[str, list[dict[str, float]]] = {"local": [], "mirrored": []}
    with (
        tempfile.TemporaryDirectory() as name,
        object_store.minio(Path(name, "minio"), ["taskset", "--cpu-list", str(other)]) as port,
    ):
        folder = Path(name)
        object_store.use_only(port)
        os.environ.update(ONWARD_CACHE=str(folder / "cache"), OMP_NUM_THREADS="1")
        (folder / "text.txt").write_text(" ".join(str(number * number) for number in range(20_000)))
        (folder / "model").mkdir()
        (folder / "model/config.json").write_text(json.dumps(MODEL))
        for number in range(options.rounds):
            for kind in sorted(figures, reverse=bool(number % 2)):  # so that a drift in speed cancels
                address = f"s3://{object_store.BUCKET}/{number}" if kind == "mirrored" else None
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    figures[kind].append(pool.submit(measure, folder, address, options.interval, own).result())
                print(kind, json.dumps({key: round(value, 2) for key, value in figures[kind][-1].items()}), flush=True)
    local, mirrored = (
        {key: statistics.median(one[key] for one in rounds) for key in rounds[0]} for rounds in figures.values()
    )
    added = {key: mirrored[key] - local[key] for key in local}
    print(
        f"With a checkpoint of {local['checkpoint_mib']:.0f} MiB every {local['seconds'] / 2:.0f} s, the mirror adds "
        f"{added['seconds'] / local['seconds']:.1%} to the time and {added['peak_mib']:.0f} MiB to the peak. "
        f"An upload takes {added['cpu_seconds_of_other_threads'] / 2:.2f} s of the processor."
    )


if __name__ == "__main__":
    main()
