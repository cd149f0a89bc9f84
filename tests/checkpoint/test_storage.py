"""Faults of the disk, damage, and rotation."""

import errno
import itertools
import json
import os
import shutil
import signal
from pathlib import Path

import pytest

import onward
from onward import atomic_io
from onward.checkpoint.manifest import Checkpoint, list_checkpoints
from support import faults, loop, tiny
from support.faults import failing
from support.processes import run_python

SAVING = {"save_steps": 1, "save_total_limit": 1, "keep_steps": 3}


def steps_held(folder):
    assert all(not checkpoint.faults() for checkpoint in list_checkpoints(folder))
    return [checkpoint.step for checkpoint in list_checkpoints(folder)]


def flip(path, place=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if place is None else place] ^= 1
    path.write_bytes(content)


@pytest.fixture(scope="module")
def at_step_2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("at-step-2")
    loop.stopped(folder, stop_at_step=2, **SAVING)
    return folder


def test_a_full_disk_at_every_file_operation_of_a_save(tmp_path, at_step_2, ends_the_same, monkeypatch, capsys):
    """An error at any stage of a save is named, and leaves a whole checkpoint."""

    def full():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    for nth in itertools.count(1):
        run = shutil.copytree(at_step_2, tmp_path / str(nth))
        with monkeypatch.context() as patch, pytest.raises((onward.OnwardError, onward.Stopped)) as ending:
            loop.train(run, stop_at_step=3, after_pass=failing(patch.setattr, nth, full), **SAVING)
        if ending.type is not onward.Stopped:
            assert "No space left" in str(ending.value) and "Free some space" in str(ending.value)
        elif "An old checkpoint was not removed" not in capsys.readouterr().err:  # which does not end a run
            break
        assert steps_held(run)[-1] in (2, 3)
        loop.train(run, save_total_limit=1, keep_steps=3)
        ends_the_same(run)
        assert steps_held(run) == [3, 6, 8]
    assert nth > 25


def test_a_kill_at_every_file_operation_of_a_save(tmp_path, at_step_2, ends_the_same):
    """A process killed at any stage of a save or a prune leaves a whole checkpoint."""
    for nth in itertools.count(1):
        run = shutil.copytree(at_step_2, tmp_path / str(nth))
        ending = run_python(faults.__file__, run, nth, json.dumps(SAVING | {"stop_at_step": 3}))
        if ending.returncode == 75:
            break
        assert ending.returncode == -signal.SIGKILL, ending.stdout
        assert steps_held(run)[-1] in (2, 3)
        loop.train(run, save_total_limit=1, keep_steps=3)
        ends_the_same(run)
        assert sorted(os.listdir(run / "checkpoints")) == [f"step-0000000{step}" for step in (3, 6, 8)]
    assert nth > 25


def test_files_are_on_disk_before_the_manifest_and_it_before_the_prune(tmp_path, at_step_2, monkeypatch):
    run, events = shutil.copytree(at_step_2, tmp_path / "run"), []

    def note(name, describe):
        call = getattr(os, name)

        def noted(first, *rest, **options):
            events.append((name, describe(first)))
            return call(first, *rest, **options)

        monkeypatch.setattr(os, name, noted)

    note("fsync", lambda descriptor: os.fstat(descriptor).st_ino)
    note("unlink", str)
    note("replace", str)
    loop.stopped(run, stop_at_step=3, **SAVING)
    new, old = Checkpoint.at(run, 3).path, Checkpoint.at(run, 2).path
    commit = events.index(("replace", str(new / ".manifest.json.partial")))
    prune = events.index(("unlink", str(old / "manifest.json")))
    assert all(("fsync", path.stat().st_ino) in events[:commit] for path in (new, *new.iterdir()))
    assert all(("fsync", path.stat().st_ino) in events[commit:prune] for path in (new, new.parent))


DAMAGE = {
    "deleted": Path.unlink,
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "flipped": flip,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_any_file_is_named_and_the_checkpoint_before_is_used(tmp_path, ends_the_same, capsys, cli, damage):
    """Nobody has to remove the newest folder by hand."""
    loop.stopped(tmp_path / "whole", save_steps=2, stop_at_step=4)
    names = os.listdir(Checkpoint.at(tmp_path / "whole", 4).path)
    assert len(names) >= 6
    for name in names:
        run, seen = shutil.copytree(tmp_path / "whole", tmp_path / name), []
        DAMAGE[damage](Checkpoint.at(run, 4).path / name)
        verified = cli("verify", run)
        assert verified.returncode == 1 and name in verified.stdout
        loop.train(run, seen=seen)
        assert name in capsys.readouterr().err and seen[0][0] == 3
        ends_the_same(run)
        assert steps_held(run) == [2, 8]


@pytest.mark.parametrize("lose", [lambda run: flip(run / "checkpoints/step-00000002/tensors.json"), None])
def test_with_no_whole_checkpoint_left_the_run_is_refused(tmp_path, at_step_2, cli, lose):
    run = shutil.copytree(at_step_2, tmp_path / "run")
    lose(run) if lose else shutil.rmtree(run / "checkpoints")
    before = (run / "training_log.csv").read_bytes()
    for _ in range(2):
        with pytest.raises(onward.InputError, match="no whole checkpoint is left"):
            loop.train(run)
    assert (run / "training_log.csv").read_bytes() == before
    assert cli("verify", run).returncode == 1


@pytest.mark.parametrize(("file", "key"), [("state-00000.json", "optimizer"), ("tensors.json", "/exp_avg_sq")])
def test_a_checkpoint_without_the_optimizers_state_is_refused(tmp_path, at_step_2, file, key):
    """Also where its checksums hold."""
    checkpoint = Checkpoint.at(shutil.copytree(at_step_2, tmp_path / "run"), 2)
    rest = {name: value for name, value in checkpoint.read_json(file).items() if not name.endswith(key)}
    entry = atomic_io.write_file(checkpoint.path / file, [atomic_io.json_bytes(rest)])
    checkpoint.commit(checkpoint.manifest()["files"] | {file: entry}, ranks=1)
    with pytest.raises(onward.InputError, match="optimizer"):
        loop.train(tmp_path / "run")


def test_the_logs_and_the_record_are_rebuilt_in_a_moved_folder(tmp_path, at_step_2, ends_the_same):
    run = shutil.copytree(at_step_2 / "checkpoints", tmp_path / "moved/checkpoints").parent
    loop.train(run)
    ends_the_same(run)
    assert (run / "training_log.csv").read_bytes().startswith((at_step_2 / "training_log.csv").read_bytes())


def test_a_newer_format_says_so_and_nothing_is_touched(tmp_path, at_step_2, cli):
    run = shutil.copytree(at_step_2, tmp_path / "run")
    manifest = Checkpoint.at(run, 2).path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(onward.InputError, match="format version 99, which is newer"):
        loop.train(run)
    assert "newer" in cli("verify", run).stderr and manifest.exists()


def test_a_read_only_folder_is_refused_before_any_work(tmp_path, at_step_2, monkeypatch):
    run, seen = shutil.copytree(at_step_2, tmp_path / "run"), []

    def refuse(*arguments):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    with monkeypatch.context() as patch, pytest.raises(onward.InputError, match="Read-only file system"):
        patch.setattr(atomic_io, "write_file", refuse)
        loop.train(run, seen=seen)
    assert not seen and steps_held(run) == [2]
    loop.train(run)


def test_a_disk_too_small_is_warned_of_at_the_start(tmp_path, monkeypatch, capsys):
    loop.stopped(tmp_path / "a", stop_at_step=1)
    assert "free" not in capsys.readouterr().err
    usage = shutil.disk_usage(tmp_path)._replace(free=20_000)  # a checkpoint's tensors take about 13 kB
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    loop.stopped(tmp_path / "b", stop_at_step=1)
    assert "lower save_total_limit" in capsys.readouterr().err


def test_rotation_goes_by_the_step_and_not_by_the_time(tmp_path):
    """Step 10 is newer than step 9, whatever the names' order and the files' times."""

    def reverse_times(run, micro, number):
        for checkpoint in list_checkpoints(tmp_path):
            for path in (checkpoint.path, *checkpoint.path.iterdir()):
                os.utime(path, (2e9 - checkpoint.step,) * 2)

    loop.train(tmp_path, batches={"steps": 11}, save_steps=1, save_total_limit=2, after_pass=reverse_times)
    assert steps_held(tmp_path) == [10, 11]


@pytest.mark.parametrize("limit", [1, 2])
@pytest.mark.parametrize(("metric", "sign"), [("eval_loss", 1), ("eval_accuracy", -1)])
def test_the_best_and_the_latest_both_stay(tmp_path, limit, metric, sign):
    """Keeping the best does not cost the checkpoint to resume from."""

    def evaluate(run, micro, number):
        if micro.last:
            run.log(**{metric: sign * micro.step})
            assert steps_held(tmp_path) == sorted({1, *range(max(1, micro.step - limit), micro.step)} - {micro.step})

    job = {"save_steps": 1, "save_total_limit": limit, "metric_for_best_model": metric, "after_pass": evaluate}
    loop.stopped(tmp_path, stop_at_step=4, **job)
    loop.train(tmp_path, **job)
    assert steps_held(tmp_path) == [1, *range(9 - limit, 9)] and tiny.record(tmp_path)["best_step"] == 1


def test_a_rewound_run_keeps_what_it_has_just_written(tmp_path, ends_the_same):
    """Later checkpoints, here damaged ones, do not evict a new one."""
    loop.stopped(tmp_path, save_steps=1, save_total_limit=9, stop_at_step=7)
    for step in (4, 5, 6, 7):
        flip(Checkpoint.at(tmp_path, step).path / "state-00000.json")
    loop.stopped(tmp_path, save_total_limit=2, stop_at_step=5)
    assert steps_held(tmp_path) == [3, 5]
    with pytest.raises(onward.InputError, match="seed: was 0, now 1"):
        loop.train(tmp_path, seed=1)
    loop.train(tmp_path)
    ends_the_same(tmp_path)


def test_a_prune_that_a_kill_cut_short_at_the_last_step_is_made_up_for(tmp_path):
    loop.train(tmp_path, save_steps=2, save_total_limit=9)
    (Checkpoint.at(tmp_path, 2).path / "manifest.json").unlink()
    loop.train(tmp_path, save_total_limit=1)
    assert os.listdir(tmp_path / "checkpoints") == ["step-00000008"]


def test_a_file_system_without_locks_warns_and_works(tmp_path, monkeypatch, capsys, cli, ends_the_same):
    def unsupported(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def look(run, micro, number):
        if (micro.step, number) == (1, 1):
            assert "Make sure yourself" in capsys.readouterr().err
            status = cli("status", tmp_path)
            assert "running" in status.stdout and "no locks" in status.stderr

    monkeypatch.setattr("fcntl.flock", unsupported)
    loop.stopped(tmp_path, stop_at_step=3, after_pass=look)
    assert "stopped, at step 3" in cli("status", tmp_path).stdout
    loop.train(tmp_path)
    ends_the_same(tmp_path)
