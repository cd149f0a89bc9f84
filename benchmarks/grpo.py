"""Seconds a step and peak memory of examples/grpo.yaml, beside TRL's GRPOTrainer. Each runs in a process of its own.

python benchmarks/grpo.py runs/demo-start/final --micro-batches 8 16 32
"""

import argparse
import json
import multiprocessing
import resource
import runpy
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"
PROMPTS, SAMPLES, TOKENS, LEARNING_RATE = 4, 8, 24, 2e-5


class Clock:
    def __init__(self):
        self.times = []

    def on_step_end(self, *_, **__):
        self.times.append(time.perf_counter())

    def figures(self):
        """The first step, which warms up, is left out."""
        seconds = (self.times[-1] - self.times[0]) / (len(self.times) - 1)
        return {
            "seconds_a_step": round(seconds, 2),
            "peak_gib": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 2),
        }


def with_onward(options, folder):
    import onward

    clock = Clock()
    onward.train(
        task="grpo",
        model=options.model,
        data=str(EXAMPLES / "orders/train.jsonl"),
        reward_funcs=f"{EXAMPLES / 'order_rewards.py'}:right_fields",
        batch_size=PROMPTS,
        num_generations=SAMPLES,
        max_completion_length=TOKENS,
        max_steps=options.steps + 1,
        learning_rate=LEARNING_RATE,
        precision=options.precision,
        callbacks=[clock],
        output_dir=folder,
    )
    return clock.figures()


def with_trl(options, folder, micro_batch):
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    chats = [json.loads(line)["messages"] for line in (EXAMPLES / "orders/train.jsonl").read_text().splitlines()]
    config = GRPOConfig(
        output_dir=folder,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=PROMPTS * SAMPLES // micro_batch,
        num_generations=SAMPLES,
        max_completion_length=TOKENS,
        max_steps=options.steps + 1,
        learning_rate=LEARNING_RATE,
        bf16=options.precision == "bf16",
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": torch.float32},
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    clock = type("Timing", (Clock, TrainerCallback), {})()
    GRPOTrainer(
        options.model,
        runpy.run_path(str(EXAMPLES / "order_rewards.py"))["right_fields"],
        config,
        Dataset.from_list([{"prompt": chat[:-1], "messages": chat} for chat in chats]),
        callbacks=[clock],
    ).train()
    return clock.figures()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="bf16")
    parser.add_argument("--micro-batches", type=int, nargs="*", default=[8, 16, 32], help="of TRL")
    options = parser.parse_args()
    trials = {"onward": (with_onward,)} | {
        f"TRL, micro-batches of {size}": (with_trl, size) for size in options.micro_batches
    }
    for name, (work, *more) in trials.items():
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            print(json.dumps({"trainer": name, **pool.submit(work, options, folder, *more).result()}), flush=True)


if __name__ == "__main__":
    main()
