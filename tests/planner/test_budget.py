"""Running jobs: their resident memory, and running out."""

import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch

from onward.memory.allocator import using_allocator
from onward.memory.watchdog import MemoryWatchdog
from onward.planner.plan import propose
from onward.recipe.inputs import load_inputs
from onward.settings.load import load_settings
from onward.settings.units import format_size
from onward.train.trainer import Trainer
from support import tiny

MIB = 2**20
needs_glibc = pytest.mark.skipif(sys.platform != "linux", reason="resident memory is steered through glibc")

# Prints the kernel's count of the peak after each of the jobs that it is given.
PEAKS = """
import sys, onward
from onward.engine.environment import peak_resident_bytes
for settings in eval(sys.argv[1]):
    onward.train(**settings)
    print(peak_resident_bytes())
"""


def peaks_after(*jobs):
    plain = [{key: str(value) for key, value in job.items()} for job in jobs]
    done = subprocess.run([sys.executable, "-c", PEAKS, repr(plain)], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return [int(line) for line in done.stdout.split()]


@needs_glibc
def test_more_evaluation_and_more_steps_take_no_more_memory(job, tmp_path):
    """The peak for 10 and for 1,000 evaluated micro-batches, and for ten times the steps, is the same within 5%."""
    model = tiny.write_model(tmp_path / "model", vocab_size=4096, num_hidden_layers=1)
    job = job | {"model": model, "precision": "auto", "micro_batch_tokens": 16, "eval_steps": 1000}
    jobs = [
        job
        | {"eval_data": tiny.write_rows(tmp_path / f"{rows}.jsonl", tiny.sum_rows(rows, seed=1))}
        | {"max_steps": steps, "output_dir": tmp_path / f"run-{rows}"}
        for rows, steps in ((5, 2), (500, 20))  # a micro-batch a row, before the first step and after the last
    ]
    short, long = peaks_after(*jobs)
    assert long < 1.05 * short


@needs_glibc
def test_a_tight_budget_holds_from_loading_to_the_export(tmp_path):
    model = tiny.write_model(tmp_path / "model", hidden_size=128, intermediate_size=4096, num_hidden_layers=4)
    (tmp_path / "text.txt").write_text("the quick brown fox " * 200)
    job = {"model": model, "data": tmp_path / "text.txt", "max_length": 128, "batch_size": 8, "max_steps": 2}
    job |= {"precision": "fp32", "output_dir": tmp_path / "run"}
    least = propose(load_inputs(load_settings(None, job | {"memory_budget": "1MiB"})), 1).least
    job["memory_budget"] = format_size(least + 60 * MIB)
    (peak,) = peaks_after(job)
    plan = tiny.record(tmp_path / "run")["plan"]
    assert plan["rounding"]["micro_batch_tokens"] < 1024
    assert peak <= plan["budget"]
    assert sum(plan["predicted"].values()) == pytest.approx(peak, rel=0.1)


@needs_glibc
@pytest.mark.parametrize("held_by", ["the heap", "the token cache"])
def test_the_watchdog_gives_unused_pages_back(tmp_path, held_by):
    def resident():
        return psutil.Process().memory_info().rss

    (tmp_path / "tokens.bin").write_bytes(bytes([1]) * 96 * MIB)
    tokens = np.memmap(tmp_path / "tokens.bin", np.uint8, mode="r")
    with using_allocator("keep"):
        level = resident() + 32 * MIB
        assert (tokens if held_by == "the token cache" else np.ones(96 * MIB, np.uint8)).min() == 1
        assert resident() > level
        with MemoryWatchdog(level, 2 * level, tmp_path):
            tiny.wait_until(lambda: resident() < level, seconds=60)
    assert tokens[-1] == 1


def test_after_running_out_the_checkpoint_is_whole_and_the_next_launch_plans_smaller(cli, tmp_path, monkeypatch):
    model = tiny.write_model(tmp_path / "model", intermediate_size=2048)
    (tmp_path / "text.txt").write_text("the quick brown fox " * 200)
    run = tmp_path / "run"
    flags = tiny.flags(model=model, data=tmp_path / "text.txt", max_length=64, max_steps=3, save_steps=1)
    flags += tiny.flags(precision="fp32", output_dir=run)
    accumulate = Trainer.accumulate

    def run_out(self, micro):
        if micro.step == 2:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        accumulate(self, micro)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "accumulate", run_out)
        failed = cli("train", *flags)
    assert failed.returncode == 1 and "Tried to allocate" in failed.stderr and "step-00000001" in failed.stderr
    assert cli("verify", run).returncode == 0
    before = tiny.record(run)["plan"]

    smaller = cli("train", *flags, "--stop-at-step", 2)
    after = tiny.record(run)["plan"]
    assert smaller.returncode == 75 and "an earlier launch ran out of memory" in smaller.stderr
    assert after["predicted"]["activations"] < before["predicted"]["activations"]

    assert "bit for bit" in cli("train", *flags).stderr
    assert tiny.record(run)["plan"] == after
