"""Whole jobs with 8-bit moments, bf16 weights without masters, and sharded 4-bit weights."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

from onward.audit.hooks import AuditHooks
from onward.planner import hardware
from onward.settings.load import load_settings
from support import lean, scenarios, tiny
from support.ranks import on_ranks

pytestmark = pytest.mark.usefixtures("no_report")

LEAN = {"optimizer": "adamw_8bit", "precision": "pure_bf16"}
SEVEN_BILLION = Path(__file__).parents[2] / "examples/7b"


def stored_dtypes(run):
    table = json.loads((run / "checkpoints" / tiny.checkpoint_names(run)[-1] / "tensors.json").read_text())
    return {key: entry["dtype"] for key, entry in table.items()}


@pytest.fixture
def train(cli, monkeypatch):
    """In this process. `stop_at` is a step and a micro-batch."""

    def run(settings, stop_at=None):
        with monkeypatch.context() as patch:
            for name, value in (
                AuditHooks(str(settings["output_dir"]), stop_at).as_variables().items() if stop_at else ()
            ):
                patch.setenv(name, value)
            done = cli("train", *tiny.flags(**settings))
        assert done.returncode == (75 if stop_at else 0), done.stderr
        return done.stderr

    return run


@pytest.mark.parametrize("spelling", ["adamw_bnb_8bit", "paged_adamw_8bit", "AdamW_8bit"])
def test_the_peers_spellings_name_the_same_optimizer(spelling):
    assert load_settings(None, {"model": "m", "data": "d", "optimizer": spelling}).optimizer == "adamw_8bit"


@pytest.mark.parametrize("extra", [LEAN, {"precision": "pure_bf16", "optimizer": "sgd"}], ids=str)
def test_a_stop_within_a_step_ends_on_the_uninterrupted_bits(train, short_job, tmp_path, extra):
    whole, broken = (short_job | extra | {"output_dir": tmp_path / name} for name in "ab")
    train(whole)
    train(broken, stop_at=(2, 1))
    train(broken)
    assert tiny.last_state(tmp_path / "b") == tiny.last_state(tmp_path / "a")
    assert {dtype for key, dtype in stored_dtypes(tmp_path / "b").items() if key.endswith(".weight")} == {"BF16"}


def test_the_lean_modes_learn_as_fp32_does(train, job, tmp_path):
    train(job | {"output_dir": tmp_path / "fp32"})
    train(job | LEAN | {"output_dir": tmp_path / "lean"})
    wanted = tiny.losses(tmp_path / "fp32")
    assert wanted[-1] < 0.8 * wanted[0]
    assert tiny.losses(tmp_path / "lean") == pytest.approx(wanted, rel=0.02)


def test_a_run_may_change_its_precision_within_a_step_and_keeps_its_moments(train, short_job, tmp_path):
    job = short_job | {"output_dir": tmp_path, "allow_changes": "precision"}
    train(job, stop_at=(1, 1))
    train(job | {"precision": "pure_bf16"}, stop_at=(2, 1))
    train(job)
    assert lean.optimizer_steps(tmp_path) == {4}


def test_one_rank_replicas_and_shards_round_equal_gradients_to_the_same_bits():
    on_ranks(3, lean.same_bits_whole_and_sharded).expect(0)


def test_under_fsdp_they_resume_bit_for_bit_and_are_resharded(train, short_job, odd_model, tmp_path):
    job = short_job | LEAN | {"model": odd_model, "max_steps": 3, "batch_size": 8, "parallel": "fsdp"}
    whole, broken = (job | {"output_dir": tmp_path / name} for name in "ab")
    on_ranks(2, scenarios.train, whole).expect(0)
    on_ranks(2, scenarios.train, broken, stop_at=(1, 1)).expect(75)
    shutil.copytree(tmp_path / "b", tmp_path / "c")
    assert "bit for bit" in on_ranks(2, scenarios.train, broken).expect(0).output
    assert tiny.last_state(tmp_path / "b") == tiny.last_state(tmp_path / "a")

    output = train(broken | {"output_dir": tmp_path / "c", "parallel": "auto"})
    assert "not bitwise identical" in output and "from 2 ranks to 1" in output
    assert tiny.losses(tmp_path / "c") == pytest.approx(tiny.losses(tmp_path / "a"), rel=2e-3)
    assert lean.optimizer_steps(tmp_path / "c") == {3}


def test_qlora_under_fsdp_stops_resumes_and_trains_as_on_one_rank(train, short_job, tmp_path):
    pytest.importorskip("bitsandbytes")
    model = tiny.write_model(tmp_path / "model", "qwen2", hidden_size=64, intermediate_size=128)
    job = short_job | {"model": model, "lora_rank": 4, "load_in_4bit": True, "adam_epsilon": 1e-3, "max_steps": 2}
    job |= {"eval_fraction": 0.1}
    train(job | {"output_dir": tmp_path / "one"})
    on_ranks(2, lean.train_whole_and_stopped, job | {"parallel": "fsdp"}, tmp_path).expect(0)
    assert tiny.last_state(tmp_path / "stopped") == tiny.last_state(tmp_path / "whole")
    torch.testing.assert_close(*(tiny.final_weights(tmp_path / name) for name in ("whole", "one")), rtol=0, atol=1e-5)


def test_a_7b_model_is_told_of_the_lean_modes_and_then_fits_72_gib(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "is_present", lambda device: device == "cpu")
    (tmp_path / "text.txt").write_text("the quick brown fox " * 3000)
    job = {"model": SEVEN_BILLION, "tokenizer": "bytes", "data": tmp_path / "text.txt", "device": "cuda"}
    job |= {"max_length": 2048, "memory_budget": "72GiB", "fast_path": False, "from_scratch": True}
    refused = cli("plan", *tiny.flags(**job))
    advice = re.search(r"cheapest change that fits is (.*), with which the job needs (\S+)\.", refused.stderr)
    assert refused.returncode == 2 and advice[1] == "optimizer: adamw_8bit and precision: pure_bf16"

    plan = json.loads(cli("plan", "--json", *tiny.flags(**job | LEAN | {"memory_budget": advice[2]})).stdout)
    held = sum(plan["breakdown"][kind] for kind in ("weights", "masters", "gradients", "optimizer"))
    assert plan["fits"] and plan["budget_bytes"] <= 72 * 2**30
    assert held / plan["weights"] == pytest.approx(6.02, abs=0.01)
    assert plan["checkpoint_bytes"] / plan["weights"] == pytest.approx(4.02, abs=0.01)
