"""A checkpoint holds the log's last entries, and shares the earlier ones with the run's other checkpoints."""

import json

import pytest

from onward.checkpoint.log_history import EARLIER_ENTRIES
from support import loop, tiny

LONG = {"batches": {"steps": 70, "micro_batch_size": 4}, "logging_steps": 1, "save_steps": 30}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    loop.train(folder, **LONG)
    return folder


def test_a_checkpoint_does_not_grow_with_the_log(whole):
    early, late = ((whole / f"checkpoints/step-000000{step}/log.json").stat().st_size for step in (30, 70))
    assert len(tiny.history(whole)) == 70 and late < 1.1 * early


def test_a_resume_has_the_whole_log(tmp_path, whole, ends_the_same):
    loop.stopped(tmp_path, **LONG, stop_at_step=50)
    # The shared file now reaches past the checkpoint of step 30, from which the run resumes.
    (tmp_path / "checkpoints/step-00000050/manifest.json").unlink()
    (tmp_path / "trainer_state.json").unlink()
    loop.train(tmp_path, **LONG)
    ends_the_same(tmp_path, whole)


def test_a_branch_has_the_whole_log_and_then_needs_no_parent(tmp_path, whole, ends_the_same):
    loop.stopped(tmp_path, **LONG, resume_from_checkpoint=whole / "checkpoints/step-00000060", stop_at_step=61)
    loop.train(tmp_path, **LONG)
    ends_the_same(tmp_path, whole)


def test_damage_to_the_earlier_entries_is_named_and_the_run_resumes(cli, tmp_path, whole, capsys):
    loop.stopped(tmp_path, **LONG, stop_at_step=50)
    assert cli("verify", tmp_path).returncode == 0
    shared = tmp_path / EARLIER_ENTRIES
    shared.write_text(shared.read_text().replace("loss", "lost", 1))
    verified = cli("verify", tmp_path)
    assert verified.returncode == 1 and EARLIER_ENTRIES in verified.stdout
    assert EARLIER_ENTRIES in cli("status", tmp_path).stdout
    loop.train(tmp_path, **LONG)
    assert "before step 31" in capsys.readouterr().err
    assert tiny.last_state(tmp_path) == tiny.last_state(whole)
    assert cli("verify", tmp_path).returncode == 0


def test_a_script_keeps_a_log_of_its_own_in_the_runs_folder(tmp_path):
    def append(run, micro, number):
        with (tmp_path / "log.jsonl").open("a") as file:
            print(micro.step, file=file)

    loop.train(tmp_path, **LONG, after_pass=append)
    assert list(map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines())) == list(range(1, 71))
