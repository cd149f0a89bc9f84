"""A run is complete only with a model that works, and that is really there and whole."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from onward import atomic_io
from onward.train import results
from onward.train.grad_scaler import LossScaler
from support.tiny import flags, write_model


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train(cli, job, run, no_report):
    return lambda **changes: cli("train", *flags(**job | {"max_steps": 2, "output_dir": run} | changes))


def status(cli, run):
    return json.loads(cli("status", run, "--json").stdout)


@pytest.mark.parametrize("steps", [2, 3, 4, 9])
@pytest.mark.parametrize("evaluation", [{}, {"eval_fraction": 0.1}])
def test_a_run_whose_loss_is_never_finite_again_fails(train, cli, run, steps, evaluation):
    """The first step has a learning rate of 0, and the second breaks the model."""
    for _ in range(2):
        failed = train(max_steps=steps, warmup_steps=1, learning_rate=1e30, save_steps=1, **evaluation)
        assert failed.returncode == 1 and not (run / "final").exists()
        assert f"The last good checkpoint is {run}/checkpoints/step-00000001." in failed.stderr
        assert status(cli, run)["status"] == "failed"


@pytest.mark.parametrize("cause", ["overflow", "warm-up"])
def test_a_run_that_made_no_update_fails(train, run, monkeypatch, cause):
    monkeypatch.setattr(LossScaler, "scale", 2.0**100 if cause == "overflow" else 1.0)
    failed = train(precision="fp16") if cause == "overflow" else train(max_steps=1, warmup_steps=1)
    assert failed.returncode == 1 and "changed the weights" in failed.stderr and not (run / "final").exists()


@pytest.mark.parametrize("method", ["bp", "zo"])
def test_a_run_whose_gradient_is_always_zero_fails(train, run, tmp_path, method):
    """A model of zeros predicts the same whatever one weight does."""
    model = write_model(tmp_path / "zeros")
    weights = load_file(model / "model.safetensors")
    save_file({name: weight.zero_() for name, weight in weights.items()}, model / "model.safetensors")
    failed = train(model=model, gradient_method=method, lora_rank=2)
    assert failed.returncode == 1 and "changed the weights" in failed.stderr and not (run / "final").exists()


def test_a_learning_rate_of_zero_is_what_the_user_asked_for(train):
    assert train(learning_rate=0).returncode == 0


def flip(path):
    content = bytearray(path.read_bytes())
    content[-2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("final/model.safetensors", lambda path: os.truncate(path, 1000)),
        ("final/model.safetensors", flip),
        ("final/model.safetensors", Path.unlink),
        ("final/tokenizer.json", Path.unlink),
        ("final", shutil.rmtree),
        ("trainer_state.json", lambda path: os.truncate(path, 10)),
        ("training_log.csv", Path.unlink),
    ],
)
def test_damaged_results_are_named_and_written_again(train, cli, run, name, damage):
    train()
    whole = {path: path.read_bytes() for path in (run / "final").iterdir()}
    damage(run / name)
    verified = cli("verify", run)
    assert verified.returncode == 1 and name in verified.stdout
    if damage is not flip:  # status reads no more than the sizes
        assert status(cli, run)["status"] == "stopped" and name in status(cli, run)["faults"][0]
    again = train()
    assert again.returncode == 0 and name in again.stderr
    assert {path: path.read_bytes() for path in (run / "final").iterdir()} == whole
    assert cli("verify", run).returncode == 0 and status(cli, run)["status"] == "complete"


def test_an_edited_model_card_is_not_damage(train, cli, run):
    train()
    (run / "final/README.md").write_text("mine")
    assert cli("verify", run).returncode == 0 and "Nothing to do" in train().stderr


def test_status_counts_only_whole_checkpoints(train, cli, run):
    train(max_steps=4, save_steps=1, stop_at_step=3)
    (run / "checkpoints/step-00000003/tensors.json").unlink()
    assert status(cli, run)["step"] == 2 and "damaged" in cli("status", run).stdout
    shutil.rmtree(run / "checkpoints/step-00000003")
    assert cli("verify", run).returncode == 1 and "had reached step-00000003" in cli("status", run).stdout


def test_an_export_that_fails_at_any_file_operation_can_be_repeated(train, cli, run, tmp_path, monkeypatch):
    """A kill is a failure after which nothing is cleaned up, so that is tried on a copy made at the same instant."""
    train()
    wanted, sync = {path.name: path.read_bytes() for path in (run / "final").iterdir()}, atomic_io.sync
    for nth in range(1, 100):
        target, killed, calls = tmp_path / f"failed-{nth}", tmp_path / f"killed-{nth}", []

        def failing(path, nth=nth, target=target, killed=killed, calls=calls):
            calls.append(path)
            if len(calls) == nth:
                shutil.copytree(target, killed)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            sync(path)

        with monkeypatch.context() as patch:
            patch.setattr(atomic_io, "sync", failing)
            if cli("export", run, "--to", target).returncode == 0:
                break
        assert not target.exists()
        for folder in (target, killed):
            assert cli("export", run, "--to", folder).returncode == 0
            assert {path.name: path.read_bytes() for path in folder.iterdir()} == wanted
    assert 10 < nth < 99


def test_a_report_that_fails_does_not_change_the_exit_code(train, monkeypatch):
    monkeypatch.setattr(results, "write_report", lambda *arguments: 1 / 0)
    stopped = train(stop_at_step=1)
    assert stopped.returncode == 75 and "report.html was not written" in stopped.stderr
    assert train().returncode == 0
