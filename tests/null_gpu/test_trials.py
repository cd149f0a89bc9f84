"""The trials of `make check-gpu` keep working between two runs on a real GPU."""

import argparse
import importlib

import pytest

from support import PROJECT, tiny

pytestmark = pytest.mark.null_gpu


@pytest.mark.parametrize("model", ["1b", "8b"])
def test_onward_and_the_trainer_are_timed_on_the_same_model(model, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(PROJECT / "benchmarks")
    trials = importlib.import_module("gpu_trials")
    monkeypatch.setattr(trials, "SHARED_SHAPE", {"vocab_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2})
    monkeypatch.setitem(trials.MODELS, model, {key: tiny.SIZES[key] for key in ("hidden_size", "intermediate_size")})
    options = argparse.Namespace(trainer="trainer", model=model, work=tmp_path, layers=1, steps=1)
    assert trials.write_model_and_rows(options)["layers"] == 1
    ours, theirs = trials.train_onward(options), trials.train_peer(options, micro_batches=2, checkpointing=True)
    assert ours["plan"]["fast_path"] and ours["tokens_per_second"] > 0 and theirs["tokens_per_second"] > 0
