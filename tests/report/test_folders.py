import json

import pytest

from onward.errors import InputError
from onward.logs.writers import FORMAT_VERSION
from onward.report.parse.read import read_runs


def test_a_run_folder_is_one_run(run_folder, write, report):
    folder = run_folder(settings={"run_name": "mine"}, promises=("exact", "exact"))
    write("step,loss\n1,9\n", "run/compare/metrics.csv")
    (run,) = report(folder)
    expected = {"name": "mine", "format": "onward", "points": 20, "last_loss": 1.2, "tokens": 2000, "devices": 2}
    expected |= {"tokens_per_second_per_device": 100, "peak_memory_bytes": 2**29, "resumes": 1, "findings": []}
    assert {key: run[key] for key in expected} == expected
    assert run["device_hours"] == pytest.approx(20 / 3600)


def test_a_live_run_has_its_time_left(run_folder, report):
    (run,) = report(run_folder(status="running", total=100))
    assert run["seconds_left"] == 40
    assert [(found["kind"], found["step"]) for found in run["findings"]] == [("incomplete", 20)]


def test_a_run_with_no_entries_yet(run_folder, report):
    (run,) = report(run_folder(steps=0, status="stopped"))
    assert (run["points"], run["status"]) == (0, "stopped")


def test_only_a_resume_that_is_not_exact_is_a_finding(run_folder, report):
    (run,) = report(run_folder(promises=("exact", "weaker")))
    assert [(found["kind"], found["step"], found["alarm"]) for found in run["findings"]] == [("restart", 11, False)]


def test_a_resume_says_what_changed(run_folder, report):
    path = run_folder(promises=("exact", "exact")) / "run.json"
    record = json.loads(path.read_text())
    record["starts"][1]["changes"] = {"max_steps": {"old": 10, "new": 20}}
    path.write_text(json.dumps(record))
    assert "max_steps from 10 to 20" in report(path.parent)[0]["findings"][0]["message"]


def test_a_newer_format_is_refused(run_folder):
    path = run_folder() / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(InputError, match="newer onward"):
        read_runs(path.parent)


def test_a_folder_gives_its_logs_and_skips_the_rest(run_folder, write, tmp_path):
    run_folder("own")
    write("step,loss\n1,2\n", "a/metrics.csv")
    write({"hidden_size": 8}, "a/run.json")
    write({"epoch": 3.0, "eval_loss": 1.0, "train_loss": 2.0, "train_runtime": 5.0}, "a/all_results.json")
    write(bytes(range(256)) * 9, "a/weights")
    for step in (9, 10):
        write({"log_history": [{"step": step, "loss": 1.0}]}, f"b/checkpoint-{step}/trainer_state.json")
    assert [run.name for run in read_runs(tmp_path)] == ["a/metrics.csv", "b/checkpoint-10/trainer_state.json", "own"]
    assert [run.name for run in read_runs(tmp_path / "**" / "metrics.csv")] == ["metrics.csv"]
