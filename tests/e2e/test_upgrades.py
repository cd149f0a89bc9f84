"""A stored run keeps what it resolved, whatever a later version would choose."""

import json

import pytest

from onward.checkpoint.run_record import read_record
from onward.data.encoder import Encoder
from onward.settings.load import load_settings
from onward.train import resume_checks
from support import tiny
from support.tiny import flags

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def train(cli, job, tmp_path):
    return lambda name="run", **changes: cli("train", *flags(**job | changes, output_dir=tmp_path / name))


def test_a_new_default_neither_changes_nor_replaces_a_run(train, tmp_path, monkeypatch, ends_the_same):
    train("whole")
    train(stop_at_step=3)

    def with_new_defaults(config, overrides):
        settings = load_settings(config, overrides)
        vars(settings).update(
            {key: value for key, value in {"seed": 7, "weight_decay": 0.5}.items() if key not in overrides}
        )
        return settings

    monkeypatch.setattr("onward.cli.train.load_settings", with_new_defaults)
    assert "seed: was 42, now 7" in train(seed=7).stderr
    assert "from step 3" in train(overwrite_output_dir=True).stderr
    ends_the_same(tmp_path / "run", tmp_path / "whole")
    train(learning_rate=0.5, overwrite_output_dir=True, stop_at_step=1)
    assert tiny.record(tmp_path / "run")["settings"]["seed"] == 7


def test_a_setting_that_was_given_and_is_now_left_out_is_a_change(train):
    train(stop_at_step=1, weight_decay=0.1)
    assert "weight_decay: was 0.1, now 0.0" in train().stderr


def test_a_stored_run_cannot_allow_code_or_name_files(train, job, tmp_path):
    train(stop_at_step=1)
    stored = read_record(tmp_path / "run")
    stored.settings |= {"trust_remote_code": True, "tokenizer": "somebody/else"}
    kept = resume_checks.inherit(load_settings(None, job), stored).settings
    assert (kept.trust_remote_code, kept.tokenizer) == (False, None)


def test_a_run_goes_on_with_corrected_tokens_and_says_so(train, tmp_path, monkeypatch):
    train(stop_at_step=3)
    encode = Encoder.encode_marked
    monkeypatch.setenv("ONWARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Encoder, "encode_marked", lambda *given: ((ids[::-1], marks) for ids, marks in encode(*given)))
    monkeypatch.setattr(resume_checks, "TOKEN_RULES", resume_checks.TOKEN_RULES + 1)
    resumed = train(overwrite_output_dir=True, stop_at_step=5)
    assert "from step 3" in resumed.stderr and "corrected the tokens" in resumed.stderr
    assert "bit for bit" not in resumed.stderr and tiny.record(tmp_path / "run")["starts"][-1]["corrections"]
    assert "bit for bit" in train().stderr


def test_all_linear_and_a_named_layer_are_both_adapted(train, tmp_path):
    assert train(lora_rank=2, lora_target_modules="all-linear,lm_head", max_steps=2).returncode == 0
    adapted = {name.split(".lora_")[0].rpartition(".")[2] for name in tiny.final_weights(tmp_path / "run")}
    assert adapted >= {"lm_head", "q_proj", "down_proj"}


def test_a_run_trains_the_parameters_that_it_began_with(train, tmp_path, monkeypatch, ends_the_same):
    with monkeypatch.context() as patch:
        patch.setattr("onward.models.lora_targets._linear_layers", lambda *_: {"model.layers.1.mlp.up_proj"})
        train("whole", lora_rank=2)
        train(lora_rank=2, stop_at_step=3)
    assert train(lora_rank=2).returncode == 0
    ends_the_same(tmp_path / "run", tmp_path / "whole")
    config = json.loads((tmp_path / "run/final/adapter_config.json").read_text())
    assert config["target_modules"] == ["model.layers.1.mlp.up_proj"]


def test_a_correction_that_changes_the_runs_length_says_so(cli, job, tmp_path, monkeypatch):
    settings = {key: value for key, value in job.items() if key != "max_steps"}
    arguments = ["train", *flags(**settings, num_train_epochs=2, output_dir=tmp_path / "run")]
    cli(*arguments, "--stop-at-step", 1)
    fingerprints = read_record(tmp_path / "run").fingerprints
    tiny.write_rows(job["data"], tiny.sum_rows(12))  # as if the same file now gave fewer examples
    found = resume_checks.fingerprints_of
    monkeypatch.setattr(resume_checks, "fingerprints_of", lambda inputs: found(inputs) | {"data": fingerprints["data"]})
    monkeypatch.setattr(resume_checks, "TOKEN_RULES", resume_checks.TOKEN_RULES + 1)
    assert "4 steps in place of 8" in cli(*arguments).stderr
