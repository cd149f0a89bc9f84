"""What a zo step with LoRA costs, in forward passes' time and in inference's memory.

    python benchmarks/zo_cost.py

Both run the engine's own objects on the same batch of made-up text, in fp32, and take turns so that they share any
noise. Memory is the peak of live tensors, weights included; inference is traced before the optimizer has any state.
"""

import argparse
import json
import random
import statistics
import string
import tempfile
import time
from pathlib import Path

import torch

from onward import console
from onward.memory.tracer import MemoryTracer
from onward.settings.load import load_settings
from onward.train.job import open_job

MOST_FORWARD_PASSES = 2.3
MOST_MEMORY_RATIO = 1.15


def write_rows(path, options):
    draw = random.Random(0)
    with path.open("w") as file:
        for number in range(options.batch_size):
            words = ("".join(draw.choices(string.ascii_lowercase, k=4)) for _ in range(options.max_length))
            label = {"label": number % 2} if options.task == "classify" else {}
            file.write(json.dumps({"text": " ".join(words), **label}) + "\n")
    return path


def measure(job, options):
    train_state, device = job.train_state, job.trainer.device
    batch = train_state.objective.collate([job.inputs.data.source[i] for i in range(options.batch_size)]).to(device)

    @torch.no_grad()
    def forward():
        train_state.objective(batch, 1.0)

    def step():
        train_state.method.accumulate(batch, 1 / batch.target_count, 1)
        train_state.method.apply(train_state.optimizers, 1e-6, 1 / train_state.method.reduce(1), 1)
        train_state.method.clear()

    def peak(work):
        with MemoryTracer() as tracer:
            work()
        return tracer.peak_bytes

    def seconds(work):
        began = time.perf_counter()
        work()
        if device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter() - began

    forward_bytes = peak(forward)
    step()
    step_bytes = peak(step)
    times = [(seconds(forward), seconds(step)) for _ in range(options.repeats)]
    forward_seconds, step_seconds = (statistics.median(column) for column in zip(*times, strict=True))
    return {
        "device": device.type,
        "threads": torch.get_num_threads(),
        "tokens": batch.tokens,
        "forward_seconds": forward_seconds,
        "step_seconds": step_seconds,
        "time_ratio": step_seconds / forward_seconds,
        "inference_mib": forward_bytes / 2**20,
        "step_mib": step_bytes / 2**20,
        "memory_ratio": step_bytes / forward_bytes,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--task", default="lm")
    parser.add_argument("--optimizer", default="adamw")
    parser.add_argument("--lora-rank", type=int, default=8)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--max-length", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    chosen = {key: value for key, value in vars(options).items() if key != "repeats"}
    with tempfile.TemporaryDirectory() as folder, console.silenced():
        places = {"data": write_rows(Path(folder, "rows.jsonl"), options), "output_dir": Path(folder, "run")}
        with open_job(load_settings(None, chosen | places | {"gradient_method": "zo"}), time.monotonic()) as job:
            figures = measure(job, options)
    met = figures["time_ratio"] <= MOST_FORWARD_PASSES and figures["memory_ratio"] <= MOST_MEMORY_RATIO
    print(json.dumps(chosen | figures | {"targets_met": met}, indent=2))
    return 0 if met else 1


if __name__ == "__main__":
    raise SystemExit(main())
