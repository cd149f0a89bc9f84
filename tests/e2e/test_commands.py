"""Changes, branches, and the commands that look into a run of `onward train`."""

import json
import shutil
import signal

import pytest
import torch
from transformers import AutoModelForCausalLM

from onward.checkpoint.manifest import Checkpoint
from onward.checkpoint.state_files import CheckpointReader
from onward.data.encoder import Encoder
from onward.train.trainer import Trainer
from support import loop, tiny
from support.tiny import flags

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def train(cli, job, tmp_path):
    return lambda name="run", **changes: cli("train", *flags(**job | changes, output_dir=tmp_path / name))


def test_changes_are_refused_with_both_values_and_moves_are_none(train, job, tmp_path, ends_the_same):
    assert train(stop_at_step=3).returncode == 75
    rows = tiny.sum_rows(22)
    rows[5]["completion"] += "?"
    other_tokenizer = shutil.copytree(job["model"], tmp_path / "tokenizer")
    config = other_tokenizer / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token": "!"}))
    changes = {
        "learning_rate": 0.5,
        "data": tiny.write_rows(tmp_path / "other.jsonl", rows),
        "model": tiny.write_model(tmp_path / "model", seed=1, attention_dropout=0.1, tie_word_embeddings=True),
        "tokenizer": other_tokenizer,
    }
    for key, value in changes.items():
        refused = train(**{key: value})
        assert refused.returncode == 2, key
        assert f"{key}: was {job.get(key, job['model'])}" in refused.stderr and f"now {value}" in refused.stderr
        assert f"--allow-changes {key}" in refused.stderr
    assert train("whole").returncode == 0
    (tmp_path / "run").rename(tmp_path / "moved")
    moved = {"model": shutil.copytree(job["model"], tmp_path / "m"), "data": job["data"].rename(tmp_path / "d.jsonl")}
    assert train("moved", **moved).returncode == 0
    ends_the_same(tmp_path / "moved", tmp_path / "whole")


def test_other_tokens_from_the_same_files_are_a_change_of_data(train, tmp_path, monkeypatch):
    assert train(stop_at_step=2).returncode == 75
    explained = train(max_length=12)
    assert explained.returncode == 2 and "data:" not in explained.stderr
    encode = Encoder.encode_marked
    monkeypatch.setenv("ONWARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Encoder, "encode_marked", lambda *given: ((ids[::-1], marks) for ids, marks in encode(*given)))
    branch = {"name": "branch", "resume_from_checkpoint": tmp_path / "run"}
    for more in ({}, {"overwrite_output_dir": True}, {"learning_rate": 1, "allow_changes": "learning_rate"}, branch):
        refused = train(**more)
        assert refused.returncode == 2 and "data: was tokenized as" in refused.stderr, more
    assert train(allow_changes="data", stop_at_step=3).returncode == 75
    assert list(tiny.record(tmp_path / "run")["starts"][-1]["changes"]) == ["data"]
    assert train(stop_at_step=4).returncode == 75


def test_an_accepted_change_takes_effect_and_is_recorded(train, tmp_path):
    constant = {"lr_scheduler_type": "constant", "warmup_steps": 0}
    train(stop_at_step=3, **constant)
    assert train(learning_rate=0.02, allow_changes="learning_rate", stop_at_step=5, **constant).returncode == 75
    assert train(learning_rate=0.02, **constant).returncode == 0
    assert tiny.losses(tmp_path / "run", "learning_rate") == [0.01] * 3 + [0.02] * 5
    assert tiny.record(tmp_path / "run")["starts"][1]["changes"] == {"learning_rate": {"old": 0.01, "new": 0.02}}


@pytest.mark.parametrize("method", ["bp", "zo"])
def test_a_half_done_step_starts_again_under_a_changed_batch(train, tmp_path, monkeypatch, ends_the_same, method):
    accumulate = Trainer.accumulate

    def interrupted(self, micro):
        accumulate(self, micro)
        if micro.step == 3:
            signal.raise_signal(signal.SIGTERM)

    train("boundary", stop_at_step=2, gradient_method=method)
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "accumulate", interrupted)
        train("within", gradient_method=method)
    assert tiny.checkpoint_names(tmp_path / "within") == ["step-00000002.0001"]
    for name in ("boundary", "within"):
        assert train(name, batch_size=5, allow_changes="batch_size", gradient_method=method).returncode == 0
    # The dropout masks differ, as the abandoned micro-batch has drawn some.
    for key in ("step", "total_tokens"):
        assert tiny.losses(tmp_path / "within", key) == tiny.losses(tmp_path / "boundary", key)


def test_a_finished_run_is_extended(train, tmp_path, ends_the_same):
    constant = {"lr_scheduler_type": "constant", "warmup_steps": 0}
    train("whole", **constant)
    train(max_steps=5, **constant)
    assert train(**constant).returncode == 2
    assert train(allow_changes="max_steps", **constant).returncode == 0
    ends_the_same(tmp_path / "run", tmp_path / "whole")
    torch.testing.assert_close(*(tiny.final_weights(tmp_path / name) for name in ("run", "whole")), atol=0, rtol=0)
    assert "is complete" in train(**constant).stderr


def test_a_branch_has_all_the_state_and_then_needs_no_parent(train, tmp_path, ends_the_same):
    train(keep_steps=3, save_total_limit=1)
    assert tiny.checkpoint_names(tmp_path / "run") == [f"step-0000000{step}" for step in (3, 6, 8)]
    point = {"resume_from_checkpoint": Checkpoint.at(tmp_path / "run", 3).path}
    assert train("other", learning_rate=0.5, **point).returncode == 2
    assert train("branch", stop_at_step=5, **point).returncode == 75
    shutil.rmtree(point["resume_from_checkpoint"])
    assert train("branch", **point).returncode == 0
    ends_the_same(tmp_path / "branch", tmp_path / "run")


def test_a_reused_folder_is_refused_or_replaced_whole(train, tmp_path):
    """An old run's checkpoints never evict a new run's."""
    train(save_steps=1)
    assert train(resume_from_checkpoint=Checkpoint.at(tmp_path / "run", 6).path).returncode == 2
    assert train(seed=1).returncode == 2
    new = {"seed": 1, "overwrite_output_dir": True, "stop_at_step": 1}
    assert train(**new).returncode == 75
    assert tiny.checkpoint_names(tmp_path / "run") == ["step-00000001"] and not (tmp_path / "run/final").exists()
    assert "Resuming from step 1" in train(**new).stderr


def test_status_verify_and_export(train, cli, tmp_path):
    run, job = tmp_path / "run", {"save_steps": 2, "eval_fraction": 0.1, "save_total_limit": 9}
    train(stop_at_step=5, **job)
    status = json.loads(cli("status", run, "--json").stdout)
    assert (status["status"], status["step"], status["total_steps"]) == ("stopped", 5, 8)
    assert [checkpoint["step"] for checkpoint in status["checkpoints"]] == [2, 4, 5]
    assert "To resume: cd " in cli("status", run).stdout
    train(**job)
    assert "complete, at step 8 of 8" in cli("status", run).stdout
    assert cli("verify", run).returncode == cli("verify", Checkpoint.at(run, 2).path).returncode == 0
    best = min((entry for entry in tiny.history(run) if "eval_loss" in entry), key=lambda entry: entry["eval_loss"])
    choices = {4: (run, "--step", 4), 2: (Checkpoint.at(run, 2).path,), 8: (run,)}
    for number, (step, words) in enumerate([*choices.items(), (best["step"], (run, "--step", "best"))]):
        assert cli("export", *words, "--to", tmp_path / str(number)).returncode == 0
        exported = dict(AutoModelForCausalLM.from_pretrained(tmp_path / str(number)).named_parameters())
        stored = CheckpointReader(Checkpoint.at(run, step)).state("model")["values"]
        assert all(torch.equal(weight, stored[name]) for name, weight in exported.items())
    assert "2, 4, 5, 6, 8" in cli("export", run, "--step", 3, "--to", tmp_path / "x").stderr
    assert "not empty" in cli("export", run, "--to", tmp_path / "0").stderr
    (Checkpoint.at(run, 8).path / "tensors.json").write_text("{}")
    assert cli("export", run, "--to", tmp_path / "x").returncode == 1 and not (tmp_path / "x").exists()
    assert json.loads(cli("verify", run, "--json").stdout)["checkpoints"][-1]["status"] == "damaged"


def test_the_commands_name_a_folder_that_is_not_a_run_of_theirs(train, cli, tmp_path):
    for words in (["status"], ["verify"], ["export", "--to", tmp_path / "x"]):
        assert cli(*words, tmp_path / "absent").returncode == cli(*words, tmp_path).returncode == 2
    loop.train(tmp_path / "own")
    exported = cli("export", tmp_path / "own", "--to", tmp_path / "x")
    for refused in (exported, train("own"), train(resume_from_checkpoint=tmp_path / "own")):
        assert refused.returncode == 2 and " loop" in refused.stderr
