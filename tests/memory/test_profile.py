import csv
import json
import os
import signal
import time

import pytest
import torch

from onward.cli.main import main
from onward.ledger import LEDGER, SET_ASIDE, Ledger
from onward.memory.tracer import MemoryTracer
from onward.profile.steps import trace_steps
from onward.settings.load import load_settings
from onward.train.job import open_job
from onward.train.trainer import Trainer
from support import tiny
from support.ranks import on_ranks

FILES = ["memory_trace.csv", "memory_utilization.csv", "report.html"]
PATHS = {
    "fast": {},
    "stock": {"fast_path": False},
    "mixed": {"precision": "bf16", "activation_checkpointing": "full"},
}


def opened(job, folder):
    flags = {key: str(value) for key, value in (job | {"output_dir": folder, "compile": False}).items()}
    return open_job(load_settings(None, flags), time.monotonic())


def weight_count(job):
    from safetensors.torch import load_file

    return sum(weight.numel() for weight in load_file(job["model"] / "model.safetensors").values())


def test_a_profile_gives_its_files_and_figures_and_leaves_the_run_alone(cli, job, tmp_path):
    run = tmp_path / "run"
    flags = tiny.flags(**job | {"output_dir": run, "stop_at_step": 1, "precision": "bf16"})
    assert cli("train", *flags).returncode == 75
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    (run / "profile").mkdir()
    Ledger(run / "profile").claim("memory_trace.rank1.csv")  # as a profile of two ranks did
    for name in ("memory_trace.rank1.csv", "memory_trace.rank2.csv", "report.html"):
        (run / "profile" / name).write_text("from before")

    result = cli("profile", *flags, "--steps", 2, "--json")

    assert result.returncode == 0, result.stderr
    assert set(os.listdir(run / "profile")) == {*FILES, LEDGER, SET_ASIDE, "memory_trace.rank2.csv"}
    assert (run / "profile" / SET_ASIDE / "report.html").read_text() == "from before"
    assert {
        path: path.read_bytes() for path in run.rglob("*") if path.is_file() and run / "profile" not in path.parents
    } == before
    figures, count = json.loads(result.stdout), weight_count(job)
    with (run / "profile" / "memory_trace.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert {row["step"] for row in rows} == {"1", "2"}
    assert {"forward", "backward", "reduce", "optimizer"} <= {row["phase"] for row in rows}
    assert "model.layers.1.mlp" in {row["module"] for row in rows if row["phase"] == "backward"}
    assert figures["peak_bytes"] == max(int(row["live_bytes"]) for row in rows) == sum(figures["breakdown"].values())
    for kind, bytes_a_weight in {"weights": 2, "masters": 4, "gradients": 4, "optimizer": 8}.items():
        assert int(rows[-1][kind]) == pytest.approx(bytes_a_weight * count, rel=0.005)
    assert figures["predicted_breakdown"]["masters"] == pytest.approx(4 * count, rel=0.005)
    assert figures["resident_peak_bytes"] > figures["peak_bytes"]
    page = (run / "profile" / "report.html").read_text()
    assert all(words in page for words in ("Alive at the peak", "Predicted", "Resident", "uncompiled"))


def test_a_profile_ends_with_a_shorter_job_and_does_not_hinder_training(cli, job, tmp_path):
    flags = tiny.flags(**job | {"output_dir": tmp_path / "run", "max_steps": 1})
    result = cli("profile", *flags)
    assert result.returncode == 0, result.stderr
    assert "Live tensors peak at" in result.stdout
    assert "step 1," in result.stdout
    assert cli("train", *flags).returncode == 0


def test_a_signal_ends_a_profile_with_nothing_left_behind(cli, job, tmp_path, monkeypatch):
    accumulate = Trainer.accumulate
    monkeypatch.setattr(Trainer, "accumulate", lambda *given: (accumulate(*given), signal.raise_signal(signal.SIGTERM)))
    result = cli("profile", *tiny.flags(**job, output_dir=tmp_path / "run"))
    assert result.returncode == 75
    assert "no profile written" in result.stderr
    assert not list((tmp_path / "run").iterdir())


def test_bad_input_is_refused(cli, job, tmp_path):
    assert cli("profile", *tiny.flags(**job, steps=0)).returncode == 2
    result = cli("profile", *tiny.flags(**job, output_dir=job["data"]))
    assert result.returncode == 2
    assert "output_dir" in result.stderr


@pytest.mark.parametrize("path", PATHS)
def test_tracing_a_job_changes_no_weight(path, job, tmp_path):
    job |= PATHS[path] | {"max_steps": 2, "batch_size": 3}
    with opened(job, tmp_path / "plain") as plain:
        plain.trainer.train()
    with opened(job, tmp_path / "traced") as traced:
        trace_steps(traced, 2)
    assert all(
        map(torch.equal, plain.train_state.weights.masters.values(), traced.train_state.weights.masters.values())
    )


@pytest.mark.parametrize("path", ["fast", "stock"])
def test_a_jobs_peak_is_that_which_torchs_profiler_finds_without_the_tracer(path, job, tmp_path, profiled_growth):
    model = tiny.write_model(tmp_path / "model", hidden_size=128, intermediate_size=512)
    job |= PATHS[path] | {"model": model, "micro_batch_tokens": 512}

    def two_steps(trainer):
        for micro in trainer.loop.micro_batches():
            trainer.accumulate(micro)
            if micro.last:
                trainer.update(micro.step)
                if micro.step == 2:
                    return

    with opened(job, tmp_path / "plain") as plain:
        growth = profiled_growth(lambda: two_steps(plain.trainer))
    plain = None
    with opened(job, tmp_path / "traced") as traced:
        with MemoryTracer() as start:
            pass
        assert trace_steps(traced, 2).peak_bytes - start.peak_bytes == pytest.approx(growth, rel=0.01)


def test_each_rank_writes_its_own_files_and_holds_half_the_state_under_fsdp(job, tmp_path):
    flags = tiny.flags(**job | {"output_dir": tmp_path / "run", "parallel": "fsdp", "device": "cpu", "steps": 1})
    ended = on_ranks(2, main, ["profile", *flags]).expect(0)
    assert ["Live tensors peak at" in output for output in ended.outputs] == [True, False]
    folder = tmp_path / "run" / "profile"
    assert sorted(os.listdir(folder)) == sorted([*FILES, LEDGER, *(name.replace(".", ".rank1.") for name in FILES)])
    for name in ("memory_trace.csv", "memory_trace.rank1.csv"):
        with (folder / name).open() as file:
            *_, last = csv.DictReader(file)
        assert int(last["optimizer"]) == pytest.approx(8 * weight_count(job) / 2, rel=0.005)
