"""Which step a record belongs to, and which run."""

import json
import math
import sqlite3
import sys

import pytest

from onward.errors import InputError
from onward.report.parse.read import read_runs

STEPS = [10, 20, 30, 40, 50, 60]


def steps_of(run, key="loss"):
    return run.curve(key).steps.tolist()


@pytest.mark.parametrize(
    "line",
    [
        "{step} | loss {loss} | lr 3.0e-04 | 500.00ms",
        "{step}: loss={loss} dt=500ms",
        "[{step:4d}/600] loss: {loss} time: 0.5s",
        "2026-01-02 10:00:00,123 INFO {step}/600 loss {loss} step time 0.5s",
        "Training:  5%|#  | {step}/600 [00:05<01:00,  2.00it/s, loss={loss}, dt=0.5]",
        "loss {loss} dt 0.5:  5%|#  | {step}/600 [00:05<01:00,  2.00it/s]",
        "[step={step}/600]\n    train/CrossEntropyLoss={loss}\n    dt=0.5",
        "step{step} loss {loss} dt 0.5",
        "n_iter={step} batch_size=8 loss={loss} dt=0.5",
        "Epoch(train) [{epoch}][{within:3d}/30]  time: 0.5000  data_time: 0.1000  loss: {loss}",
        "Epoch: [{epoch}][{within}/30]\tTime 0.500 (0.500)\tLoss {loss} (9.0)",
        "Epoch {epoch}/2 [{within}/30] loss: {loss} dt: 0.5",
        "[{epoch}, {within:5d}] loss: {loss} dt: 0.5",
        '{{"num_steps": {step}, "loss": {loss}, "dt": 0.5}}',
        '{{"progress": "{step}/600", "loss": {loss}, "dt": 0.5}}',
        '{{"step": "{step} of 600", "loss": {loss}, "dt": 0.5}}',
        '{{"epoch": "{epoch}/2", "iter": "{within}/30", "loss": {loss}, "dt": 0.5}}',
    ],
)
def test_steps_in_other_spellings(read, line):
    places = [{"step": step, "epoch": (step + 20) // 30, "within": (step - 10) % 30 + 10} for step in STEPS]
    run = read("".join(line.format(loss=f"{60 / place['step']:.2f}", **place) + "\n" for place in places))
    assert (run.step_unit, steps_of(run), run.curve("loss").values[-1]) == ("step", STEPS, 1)
    assert (run.curve("seconds").values[-1], run.restarts) == (30, ())
    assert run.total_steps == (600 if "600" in line else None)


def test_an_epoch_is_as_long_as_the_log_says_and_may_be_named_above_its_steps(read):
    epoch = "Epoch {}\nstep 10/25 loss 2.0\nstep 20/25 loss 1.5\nValidation [3/3] loss: 1.75\n"
    run = read(epoch.format(1) + epoch.format(2))
    assert (steps_of(run), steps_of(run, "eval_loss"), run.assumptions) == ([10, 20, 35, 45], [20, 45], ())


def test_a_progress_bar_that_starts_each_epoch_with_the_last_loss_is_not_a_restart(read):
    bar = "Epoch {}:  5%|#  | {}/20 [00:01<00:09,  2.00s/it, train_loss={}]\r"
    run = read("".join(bar.format(epoch, step, 50 - 20 * epoch - step) for epoch in (0, 1) for step in (0, 10, 20)))
    assert (steps_of(run), run.restarts, run.unchecked) == ([0, 10, 20, 30, 40], (), ())


def test_a_resume_in_a_log_that_counts_by_epoch(read):
    places = [(1, 10), (1, 20), (1, 30), (2, 10), (2, 20), (2, 30), (2, 20), (2, 30), (3, 10)]
    run = read("".join(f"epoch {epoch} step {step}/30 loss 1.0\n" for epoch, step in places))
    assert (steps_of(run), [restart.step for restart in run.restarts]) == ([*STEPS, 70], [50])


@pytest.mark.parametrize(
    "line",
    [
        "loss {loss} | 500.00ms",
        "{rank}: loss {loss} | 500.00ms",
        "Train [{samples}/60000 (1%)] loss: {loss} | 500.00ms",
        '{{"loss": {loss}, "step_time": 0.5, "batch_size": {samples}}}',
    ],
)
def test_without_a_step_no_time_is_added_up_and_the_report_says_so(write, report, line):
    text = "".join(line.format(loss=9 / row, rank=row % 4, samples=64 * row) + "\n" for row in range(1, 13))
    (run,) = report(write(text))
    assert (run["step_unit"], run["points"], "seconds" in run) == ("record", 12, False)
    assert [found["kind"] for found in run["findings"]] == ["no_step"]
    assert any("time" in name for name in run["unchecked"])


def test_the_time_of_a_step_is_not_that_of_an_epoch(read):
    assert "seconds" not in read("epoch,loss,step_time\n1,3,0.5\n2,2,0.5\n3,1,0.5\n").curves
    assert read("epoch,loss,time\n1,3,50\n2,2,50\n3,1,50\n").curve("seconds").values[-1] == 150


def stage(line, length, level):
    return "".join(
        line.format(step=step, length=length, loss=level + 1 / (step + 4), epoch=step / length) + "\n"
        for step in range(1, length + 1)
    )


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("", "step {step}/{length} | loss: {loss:.4f}"),
        ("", "{step} | loss {loss:.4f}"),
        ("", "{{'loss': {loss:.4f}, 'epoch': {epoch:.3f}}}"),
        ("", '{{"step": {step}, "loss": {loss}}}'),
        ("step,loss\n", "{step},{loss}"),
    ],
)
@pytest.mark.parametrize("lengths", [(60, 30, 20), (20, 20, 60), (11, 11, 11)])
def test_stages_in_one_file_are_runs_of_their_own(write, report, header, line, lengths):
    runs = report(write(header + "".join(stage(line, length, 5 - place) for place, length in enumerate(lengths))))
    assert [run["points"] for run in runs] == list(lengths)
    assert runs[1]["name"] == f"log (run 2 of {len(lengths)})"
    assert not [found for run in runs for found in run["findings"] if found["alarm"] or found["kind"] == "restart"]


def test_many_short_stages_are_not_ranks_that_overtake_each_other(write):
    runs = read_runs(write("".join(stage("step {step} loss {loss}", 3, level) for level in range(5))))
    assert [steps_of(run) for run in runs] == [[1, 2, 3]] * 5


def test_each_stage_has_its_own_names_total_and_evaluations(write):
    first = "Step 0 | Validation loss: 9.0\n" + stage("step {step}/{length} | loss: {loss:.4f}", 30, 3)
    second = "Step 0 | Validation loss: 2.5\n" + stage("Step {step} | Training loss: {loss:.4f}", 10, 1)
    one, two = read_runs(write(first + "Step 30 | Validation loss: 3.5\nPeak memory usage: 5MiB\n" + second))
    assert (one.total_steps, one.curve("eval_loss").values.tolist(), len(one.curve("memory"))) == (30, [9, 3.5], 1)
    assert (two.total_steps, two.curve("eval_loss").values.tolist(), len(two.curve("memory"))) == (None, [2.5], 0)


def test_stages_of_different_trainers(write):
    first = "".join(f"iter {step}: loss {9 - step / 10}\n" for step in range(0, 60, 10))
    second = "".join(f"epoch 1 step {step} loss {1 + 1 / step}\n" for step in (10, 20, 30))
    assert [steps_of(run) for run in read_runs(write(first + second))] == [[0, 10, 20, 30, 40, 50], [10, 20, 30]]


def test_an_opening_evaluation_with_no_step_belongs_to_the_next_run(write):
    text = "".join(f"val loss 9.0\n{stage('step {step} loss {loss}', 9, level)}val loss {level}\n" for level in (3, 2))
    assert [run.curve("eval_loss").values.tolist() for run in read_runs(write(text))] == [[9, 3], [9, 2]]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (range(10, 60, 10), range(20, 90, 10)),
        (range(0, 60, 10), range(10, 90, 10)),
        (range(1001, 1030), range(1001, 1060)),
        (range(1, 20), range(1, 60)),
    ],
    ids=["the first checkpoint", "a trainer that logs step 0", "a log that begins late", "the same run again"],
)
def test_a_resume_stays_one_run(read, before, after):
    run = read("".join(f"step {step} loss {1 + 9 / (step + 1)}\n" for step in (*before, *after)))
    assert [restart.step for restart in run.restarts] == [after[0]]


# A name, a status, and for each metric its values at steps 10, 20 and 30.
TRACKED = [
    ("first", "FINISHED", {"train/loss": [3, 2, 1], "eval_loss": [4, 3, 2.5], "system/cpu": [50, 60, 70]}),
    ("second", "FAILED", {"loss": [3, 2, 1.5], "kl": [0.5, math.nan, math.inf]}),
    ("removed", "FINISHED", {"loss": [9, 9, 9]}),
]


def mlflow_folder(write):
    write("name: Default\nlifecycle_stage: active\n", "mlruns/0/meta.yaml")
    for place, (name, status, metrics) in enumerate(TRACKED):
        run = f"mlruns/{'.trash/' * (name == 'removed')}0/id{place}"
        write(f"run_name: {name}\nstatus: {3 if status == 'FINISHED' else 4}\n", f"{run}/meta.yaml")
        write(str(place), f"{run}/params/seed")
        write("step,loss\n1,9\n", f"{run}/artifacts/other.csv")
        for key, values in metrics.items():
            lines = [f"{1_700_000_000_000 + 5000 * row} {value} {10 * row}\n" for row, value in enumerate(values, 1)]
            path = write("".join(lines), f"{run}/metrics/{key}")
    return next(parent for parent in path.parents if parent.name == "mlruns")


def mlflow_database(write):
    path = write("", "mlflow.db")
    database = sqlite3.connect(path)
    database.executescript(
        "CREATE TABLE runs (run_uuid, name, status, lifecycle_stage, start_time); CREATE TABLE params (run_uuid, key, "
        "value); CREATE TABLE metrics (run_uuid, key, value, timestamp, step, is_nan)"
    )
    for place, (name, status, metrics) in enumerate(TRACKED):
        stage = "deleted" if name == "removed" else "active"
        database.execute("INSERT INTO runs VALUES (?, ?, ?, ?, ?)", [place, name, status, stage, place])
        database.execute("INSERT INTO params VALUES (?, 'seed', ?)", [place, str(place)])
        for key, values in metrics.items():
            for row, value in enumerate(values, 1):
                stored = 0 if math.isnan(value) else min(value, sys.float_info.max)
                cells = [place, key, stored, 1_700_000_000_000 + 5000 * row, 10 * row, math.isnan(value)]
                database.execute("INSERT INTO metrics VALUES (?, ?, ?, ?, ?, ?)", cells)
    database.commit()
    database.close()
    return path


@pytest.mark.parametrize("store", [mlflow_folder, mlflow_database])
def test_mlflow_s_stores(write, report, store):
    path = store(write)
    first, second = report(path)
    expected = {"name": "first", "format": "mlflow", "status": "complete", "last_step": 30, "last_loss": 1}
    expected |= {"last_eval_loss": 2.5, "seconds": 10, "unchecked": ["system/cpu"], "findings": []}
    assert {key: first[key] for key in expected} == expected
    assert [(found["kind"], found["step"]) for found in second["findings"]] == [("non_finite", 20), ("incomplete", 30)]
    run = read_runs(path)[1]
    assert (run.details, json.dumps(run.curve("kl").values.tolist())) == ({"seed": "1"}, "[0.5, NaN, Infinity]")


def test_mlflow_metrics_that_were_given_no_step(write):
    write("run_name: a\nstatus: 3\n", "run/meta.yaml")
    path = write("1700000000000 3.0 0\n1700000000000 2.0 0\noops\n1700000000001 1.0 0\n", "run/metrics/loss")
    (run,) = read_runs(path.parents[1])
    assert (run.step_unit, run.curve("loss").values.tolist()) == ("record", [3, 2, 1])
    assert "line 3" in run.warnings[0]


def test_another_database_is_not_a_log(write):
    path = write("", "other.db")
    database = sqlite3.connect(path)
    database.execute("CREATE TABLE runs (name)")
    database.close()
    with pytest.raises(InputError, match="no MLflow run"):
        read_runs(path)
