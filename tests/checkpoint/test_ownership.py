"""onward deletes only what it wrote, and never because something outside the run changed."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest

import onward
from onward import atomic_io
from onward.checkpoint.manifest import Checkpoint
from onward.ledger import LEDGER, Ledger
from support import loop, tiny
from support.tiny import flags

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train(cli, job, run):
    return lambda **changes: cli("train", *flags(**job | {"max_steps": 2, "output_dir": run} | changes))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def put(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize("key", ["model", "tokenizer", "link", "linked files", "data"])
def test_a_job_never_deletes_what_it_reads(train, run, tmp_path, key):
    train()
    (tmp_path / "link").symlink_to(run / "final")
    (tmp_path / "links").mkdir()
    for path in (run / "final").iterdir():
        (tmp_path / "links" / path.name).symlink_to(path)
    read = {
        "model": {"model": run / "final"},
        "tokenizer": {"tokenizer": run / "final"},
        "link": {"model": tmp_path / "link"},
        "linked files": {"model": tmp_path / "links"},
        "data": {"data": run / "final/README.md"},
    }
    before = contents(run)
    refused = train(**read[key], lora_rank=2, overwrite_output_dir=True)
    assert refused.returncode == 2 and "would delete what it reads" in refused.stderr
    assert contents(run) == before


@pytest.mark.parametrize(
    "again", [{"max_steps": 3, "allow_changes": "max_steps"}, {"seed": 1, "overwrite_output_dir": 1}]
)
def test_the_users_files_in_a_run_outlast_more_training(train, cli, run, again):
    train(save_steps=1)
    names = ("final/model.gguf", "final/.git/HEAD", "checkpoints/step-00000001/notes.txt", "notes.txt")
    unmoved = [put(run / name) for name in (*names, "checkpoints/step-00000000/run.json")]
    put(run / "final/README.md", "my own card")
    result = train(**again, save_total_limit=1)
    assert result.returncode == 0
    assert all(path.read_text() == "mine" for path in unmoved)
    assert (run / "set-aside/final/README.md").read_text() == "my own card" and "set-aside" in result.stderr
    assert os.listdir(run / "set-aside/final") == ["README.md"]
    assert os.listdir(run / "checkpoints/step-00000001") == ["notes.txt"]
    assert cli("verify", run).returncode == 0


def test_a_folder_with_the_name_of_a_checkpoint_or_of_the_model_is_set_aside(train, run):
    train(stop_at_step=1)
    put(run / "checkpoints/step-00000002/log.json")
    put(run / "final/config.json")
    assert train().returncode == 0
    for name in ("checkpoints/step-00000002/log.json", "final/config.json"):
        assert (run / "set-aside" / name).read_text() == "mine"


def test_another_runs_checkpoint_is_not_rotated_away(tmp_path):
    loop.stopped(tmp_path / "other", stop_at_step=1)
    loop.stopped(tmp_path / "run", stop_at_step=2)
    copy = shutil.copytree(Checkpoint.at(tmp_path / "other", 1).path, Checkpoint.at(tmp_path / "run", 1).path)
    before = contents(copy)
    loop.train(tmp_path / "run", save_steps=1, save_total_limit=1)
    assert tiny.checkpoint_names(tmp_path / "run") == ["step-00000001", "step-00000008"] and contents(copy) == before


def test_a_copy_without_hidden_files_still_rotates_its_checkpoints(tmp_path):
    loop.stopped(tmp_path, save_steps=1, stop_at_step=3)
    (tmp_path / LEDGER).unlink()
    loop.train(tmp_path, save_total_limit=1)
    assert os.listdir(tmp_path / "checkpoints") == ["step-00000008"] and not (tmp_path / "set-aside").exists()


def test_a_record_cannot_lead_a_removal_out_of_its_folder(tmp_path):
    outside = put(tmp_path / "outside.txt")
    put(tmp_path / "run" / LEDGER, json.dumps({"files": ["../outside.txt", str(outside), "", "."]}))
    ledger = Ledger(tmp_path / "run")
    ledger.remove("../outside.txt", str(outside), "", ".")
    assert outside.exists() and ledger.exists


@pytest.mark.parametrize("changed", ["data", "tokenizer", "model"])
def test_a_file_that_changes_behind_the_same_settings_never_replaces_the_run(train, job, run, tmp_path, changed):
    same = {"model": shutil.copytree(job["model"], tmp_path / "model"), "overwrite_output_dir": True}
    train(stop_at_step=1, **same)
    if changed == "data":
        tiny.write_rows(job["data"], tiny.sum_rows(22, seed=1))
    elif changed == "model":
        tiny.write_model(same["model"], seed=1, attention_dropout=0.1, tie_word_embeddings=True)
    else:
        config = same["model"] / "tokenizer_config.json"
        config.write_text(config.read_text() + "\n")
    before = contents(run)
    refused = train(**same)
    assert refused.returncode == 2 and f"{changed}: was" in refused.stderr and "never because a file" in refused.stderr
    assert contents(run) == before
    assert "Replacing the run" in train(seed=1, **same).stderr


def test_spelling_out_the_precision_that_was_chosen_is_not_a_change(train, run):
    train(precision="auto", stop_at_step=1)
    resumed = train(precision=tiny.record(run)["plan"]["rounding"]["precision"], overwrite_output_dir=True)
    assert resumed.returncode == 0 and "from step 1" in resumed.stderr


@pytest.mark.parametrize("how", ["removed", "moved"])
def test_a_run_that_has_lost_its_folder_leaves_the_new_one_alone(run, tmp_path, how):
    loop.stopped(tmp_path / "new", seed=1, save_steps=1, stop_at_step=3)
    seen = {}

    def replace_folder(_, micro, number):
        if micro.step == 2 and not seen:
            shutil.rmtree(run) if how == "removed" else run.rename(tmp_path / "moved")
            seen.update(contents((tmp_path / "new").rename(run)))

    with pytest.raises(onward.OnwardError, match="was removed, moved or replaced"):
        loop.train(run, save_total_limit=1, after_pass=replace_folder)
    assert contents(run) == seen


def test_a_checkpoint_that_cannot_be_read_for_now_is_not_damaged(tmp_path, monkeypatch, ends_the_same):
    loop.stopped(tmp_path, save_steps=1, stop_at_step=3)

    def outage(paths):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with monkeypatch.context() as patch, pytest.raises(onward.OnwardError, match="Input/output error") as failure:
        patch.setattr(atomic_io, "checksum_of_files", outage)
        loop.train(tmp_path)
    assert failure.value.exit_code == 75 and len(tiny.checkpoint_names(tmp_path)) == 3
    loop.train(tmp_path)
    ends_the_same(tmp_path)


def test_a_prune_that_fails_does_not_end_the_run(tmp_path, monkeypatch, capsys, ends_the_same):
    def busy(path):
        raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rmdir", busy)
        loop.stopped(tmp_path, save_steps=1, save_total_limit=1, stop_at_step=3)
    assert "was not removed" in capsys.readouterr().err
    loop.train(tmp_path, save_total_limit=1)
    assert os.listdir(tmp_path / "checkpoints") == ["step-00000008"]
    ends_the_same(tmp_path)


def test_on_colab_a_pruned_file_is_emptied_unless_it_has_another_name(tmp_path, run, monkeypatch):
    monkeypatch.setenv("COLAB_RELEASE_TAG", "any")
    loop.stopped(run, stop_at_step=1)
    old = Checkpoint.at(run, 1).path
    os.link(old / "tensors.json", tmp_path / "copy")
    with (old / "tensors-00000-000.safetensors").open("rb") as in_the_bin:
        loop.train(run, save_total_limit=1)
        assert in_the_bin.read() == b"" and json.loads((tmp_path / "copy").read_text())


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, 524])
def test_every_way_of_having_no_locks_is_only_a_warning(tmp_path, monkeypatch, capsys, code):
    def unsupported(*arguments):
        raise OSError(code, "no locks")

    monkeypatch.setattr("fcntl.flock", unsupported)
    loop.stopped(tmp_path, stop_at_step=1)
    assert "has no locks" in capsys.readouterr().err
