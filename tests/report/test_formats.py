"""Each trainer's spelling, on small logs of our own."""

import json
import math
import sys

import pytest

from onward.errors import InputError
from onward.report.parse.read import read_runs

LOSSES = {10: 3.5, 20: 2.25, 30: 1.75}


def points(run, key="loss"):
    return dict(zip(run.curve(key).steps.tolist(), run.curve(key).values.tolist(), strict=True))


def lines(template):
    return "".join(
        template.replace("STEP", str(step)).replace("LOSS", str(loss)) + "\n" for step, loss in LOSSES.items()
    )


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            "[default7]: iteration  STEP/  500 | consumed tokens: STEP000 | elapsed time per iteration (ms): 2000.0 | "
            "learning rate: 1.500E-07 | aux loss: 9.0 | lm loss: LOSSE+00 | loss scale: 4096.0 | grad norm: 16.4 | "
            "number of skipped iterations:   0 | number of nan iterations:   0 |",
            {"tokens": 30000, "seconds": 60, "learning_rate": 1.5e-7, "grad_norm": 16.4, "skipped_steps": 0},
        ),
        (
            "[rank0]:[titan] 2026-06-12 00:39:STEP,960 - root - INFO - \x1b[31mstep: STEP  \x1b[32mloss:  LOSS  "
            "grad_norm: 85.0  memory:  1.50GiB(5.57%)  tps: 12,280  tflops: 0.61  mfu: N/A\x1b[39m",
            {"memory": 1.5 * 2**30, "tokens_per_second_per_device": 12280, "seconds": 20},
        ),
        ("iter STEP: loss LOSS, time 500.00ms, mfu -100.00%", {"seconds": 15}),
        ("s:STEP trl:LOSS\ns:STEP tel:4.5", {"eval_loss": 4.5}),
        (
            "step STEP/99 | loss LOSS (+nanz)| norm 22.5 (+nanz)| lr 8.57e-07 | 1000.0 ms | 39.4% bf16 MFU | 2054 tok/s"
            "\nval loss 4.5",
            {"grad_norm": 22.5, "tokens_per_second": 2054, "seconds": 30, "eval_loss": 4.5},
        ),
        ("step:STEP/99 train_loss:LOSS train_time:STEP000ms step_avg:82.87ms", {"seconds": 30}),
        (
            "step 000STEP/00099 (1.0%) | loss: LOSS | dt: 9.5ms | tok/sec: 1,084,000 | total time: 0.STEPm",
            {"seconds": 18},
        ),
        ("step=STEP loss=LOSS\nvalidate step: STEP  loss: 4.5", {"eval_loss": 4.5}),
        (
            "iteration STEP | lm loss: LOSS\n validation loss at iteration STEP | lm loss value: 4.5 |",
            {"eval_loss": 4.5},
        ),
        ("Epoch [1/5], Step [STEP/600], Loss: LOSS, Acc: 91.5%", {"accuracy": 0.915}),
        ("INFO {'step': STEP, 'loss': 'LOSS', 'grad_norm': tensor(0.5, device='cuda:0')}", {"grad_norm": 0.5}),
        (
            '{"current_steps": STEP, "loss": LOSS, "eval_loss": null, "elapsed_time": "1 day, 0:00:STEP"}',
            {"seconds": 86430},
        ),
        ('{"_step": 1STEP, "iter": STEP, "metrics": {"loss": LOSS, "lr": [0.5, 0.1]}}', {"learning_rate": 0.5}),
        (
            '{"step": STEP, "mode": "train", "loss": LOSS}\n{"step": STEP, "mode": "val", "loss": 4.5}',
            {"eval_loss": 4.5},
        ),
    ],
)
def test_a_record_a_line(read, template, expected):
    run = read("Starting, with learning rate 0.1\n" + lines(template))
    assert points(run) == LOSSES
    assert {key: run.curve(key).values[-1] for key in expected} == pytest.approx(expected)
    assert not run.warnings


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("epoch,step,train_loss_epoch,train_loss_step", "0,STEP,,LOSS\n0,STEP5,9.0,"),
        ("epoch,loss,val_loss", "STEP,LOSS,NA"),
        ("Wall time,Step,Value", "15756187STEP.5,STEP,LOSS"),
        ("run_id,key,value,step", "a,loss,LOSS,STEP\na,lr,0.1,STEP"),
        ("globalStep   Loss/train", "STEP   LOSS"),
        ("| Step | Training Loss |\n|---|---|", "| STEP | LOSS |"),
        ("step,train/mse_loss", "STEP,LOSS"),
    ],
)
def test_tables(read, header, row):
    assert points(read(f"{header}\n{lines(row)}")) == LOSSES


@pytest.mark.parametrize(
    "document",
    [
        [{"step": step, "loss": loss} for step, loss in LOSSES.items()],
        {"history": [{"step": step, "loss": loss} for step, loss in LOSSES.items()]},
        {"epoch": list(LOSSES), "loss": list(LOSSES.values()), "layers": [1]},
        [[1.7e9 + step, step, loss] for step, loss in LOSSES.items()],
    ],
)
def test_json_documents(read, document):
    assert points(read(document)) == points(read(json.dumps(document))) == LOSSES


def test_a_trainer_state_keeps_its_summary_and_evaluations_out_of_the_points(read):
    history = [
        {"step": 10, "loss": 3.5, "memory/max_allocated (GiB)": 2, "memory/max_active (GiB)": 3},
        {"step": 10, "eval_loss": 3.0, "eval_wiki_2_loss": 4.0, "eval_runtime": 9.0},
        {"step": 20, "loss": None},
        {"step": 25, "train_loss": 9.0, "train_runtime": 60.0},
    ]
    run = read({"global_step": 25, "max_steps": 25, "log_history": history})
    assert points(run) == pytest.approx({10: 3.5, 20: math.nan}, nan_ok=True)
    assert points(run, "eval_loss/wiki_2") == {10: 4.0}
    assert points(run, "memory") == {10: 2 * 2**30}
    assert (run.status, points(run, "seconds")) == ("complete", {25: 60})


def test_a_runtime_in_every_entry_is_the_time_so_far(read):
    history = [{"step": step, "loss": loss, "train_runtime": step * 2.0} for step, loss in LOSSES.items()]
    live = read({"log_history": history})
    assert (points(live), points(live, "seconds"), live.status) == (LOSSES, {10: 20, 20: 40, 30: 60}, None)
    closed = read({"log_history": [*history, {"step": 31, "train_loss": 9.0, "train_runtime": 62.0}]})
    assert (points(closed), closed.status) == (LOSSES, "complete")


def test_a_unit_may_change_from_line_to_line(read):
    run = read("step 1 loss 2 tokens 900K\nstep 2 loss 1 tokens 1.5M\n")
    assert points(run, "tokens") == {1: 9e5, 2: 1.5e6}


def test_settings_and_code_above_a_log_are_no_records(read):
    run = read("val_loss = 0\nloss = 0.0\nlr = 0.5\n" + lines("step:STEP train_loss:LOSS val_loss:LOSS"))
    assert points(run) == points(run, "eval_loss") == LOSSES
    assert "learning_rate" not in run.curves
    assert points(read('{"run_name": "a", "lr": 0.5}\n' + lines('{"step": STEP, "loss": LOSS}'))) == LOSSES


def test_nan_that_only_fills_empty_cells_is_left_out(read):
    run = read("step,loss,val_loss\n1,2,nan\n2,2,3\n3,2,nan\n4,2,2.5\n")
    assert points(run, "eval_loss") == {2: 3, 4: 2.5}


def test_without_a_step_the_epoch_serves_and_then_the_place(read):
    def printed(epochs):
        entries = [{"loss": loss, "epoch": epoch} for loss, epoch in zip(LOSSES.values(), epochs, strict=True)]
        entries += [{"eval_loss": 2.0, "epoch": epochs[-1]}, {"train_runtime": 5.0, "train_loss": 9.0, "epoch": 2.0}]
        return read("".join(f" 10%|#  | 1/240 [00:05<22:04,  5.54s/it]\r{entry}\n" for entry in entries))

    assert points(printed([0.5, 1.0, 1.5])) == {0.5: 3.5, 1.0: 2.25, 1.5: 1.75}
    rounded = printed([0.0, 0.01, 0.01])
    assert (rounded.step_unit, points(rounded)) == ("record", {1: 3.5, 2: 2.25, 3: 1.75})
    assert points(rounded, "eval_loss") == {3: 2.0}
    assert points(read(lines("loss: LOSS"))) == {1: 3.5, 2: 2.25, 3: 1.75}


def test_a_step_that_starts_again_in_each_epoch_is_not_a_restart(read):
    run = read("".join(f"epoch {epoch} step {step}/20 loss 1.0\n" for epoch in (1, 2) for step in (10, 20)))
    assert (list(points(run)), run.restarts, run.total_steps) == ([10, 20, 30, 40], (), None)


def test_an_estimate_beside_step_losses_is_not_a_point(read):
    run = read("step 10: train loss 9.0, val loss 4.5\n" + lines("iter STEP: loss LOSS"))
    assert (points(run), points(run, "eval_loss"), run.restarts) == (LOSSES, {10: 4.5}, ())


def test_several_runs_in_one_file(write):
    by_method = read_runs(write("method,step,train_loss\nzo,1,2\nbp,1,3\nzo,2,1\n"))
    assert [(run.name, points(run)) for run in by_method] == [("zo", {1: 2, 2: 1}), ("bp", {1: 3})]
    exported = read_runs(write("Step,a - b - train/loss,a - b - train/loss__MIN,c - train/loss\n1,2,0,\n2,1,0,3\n"))
    assert [(run.name, points(run)) for run in exported] == [("a - b", {1: 2, 2: 1}), ("c", {2: 3})]


def test_a_tensorboard_download_is_named_by_its_tag(read):
    run = read("Wall time,Step,Value\n1575618724,1,0.5\n", "run-a-tag-eval_accuracy.csv")
    assert (points(run), points(run, "eval_accuracy")) == ({}, {1: 0.5})


@pytest.mark.parametrize(("time", "seconds", "unit"), [(4000, 4000, "seconds"), (1.5, 5400, "hours")])
def test_one_header_holds_seconds_or_hours(write, report, time, seconds, unit):
    rows = "".join(f"{1000 * k},{4e9 * k},2.0,{time * k},{time * k * 64}\n" for k in (1, 2))
    (run,) = report(write("training_steps,training_tokens,training_loss,walltime,gputime\n" + rows))
    assert (run["devices"], run["tokens_per_step"]) == (64, 4_000_000)
    assert run["device_hours"] == pytest.approx(2 * seconds * 64 / 3600)
    assert run["tokens_per_second_per_device"] == pytest.approx(4e9 / seconds / 64)
    assert [(found["kind"], f"read as {unit}" in found["message"]) for found in run["findings"]] == [
        ("assumed_unit", True)
    ]


def test_memory_traces(write, report):
    copied = "Notifications\n4 lines (4 loc)\n1\n2\n3\n4\n10.5\n30.25\n20\n10.5\n"
    profile = (
        "step,phase,module,operation,live_bytes,weights,other\n1,forward,a,mm,30,10,20\n1,backward,b,mm,50,10,40\n"
    )
    runs = report(write(copied, "a"), write(profile, "b"))
    assert [(run["samples"], run["peak_memory_bytes"]) for run in runs] == [(4, 30.25 * 2**20), (2, 50)]


def test_an_audit(write, report):
    text = "seed=1 scenario=full_boundary exact=true\nseed=1 scenario=omit_rng exact=false first_divergent_step=6\n"
    (run,) = report(write(text))
    assert (run["cases"], run["exact_cases"], run["points"]) == (2, 1, 0)
    assert [(found["step"], found["alarm"]) for found in run["findings"]] == [(6, False)]


@pytest.fixture
def event_folder(tmp_path):
    """Two starts of one run: scalars as PyTorch writes them, then as TensorFlow does."""
    pytest.importorskip("tensorboard")
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter
    from tensorboard.util.tensor_util import make_tensor_proto

    for name, losses in (("first", {10: 3.5, 20: 9.0}), ("second", {20: 2.25, 30: 1.75})):
        with (tmp_path / name).open("wb") as file:
            RecordWriter(file).write(Event(wall_time=1.7e9, file_version="brain.Event:2").SerializeToString())
            for step, loss in losses.items():
                event = Event(wall_time=1.7e9 + step, step=step)
                value = {"simple_value": loss} if name == "first" else {"tensor": make_tensor_proto(loss)}
                event.summary.value.add(tag="train/loss", **value)
                event.summary.value.add(tag="train/train_loss", simple_value=7)
                RecordWriter(file).write(event.SerializeToString())
    return tmp_path


def test_event_files_of_one_folder_are_one_run(event_folder):
    (run,) = read_runs(event_folder)
    assert (points(run), [restart.step for restart in run.restarts]) == (LOSSES, [20])


def test_event_files_name_the_extra_that_they_need(event_folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.backend.event_processing.event_file_loader", None)
    with pytest.raises(InputError, match=r"\[tensorboard\]"):
        read_runs(event_folder)


def test_bare_records_and_a_role_inside_a_name(read):
    run = read(lines("STEP train LOSS\nSTEP val 4.5\nSTEP hella 0.25"))
    assert (points(run), points(run, "eval_loss")) == (LOSSES, dict.fromkeys(LOSSES, 4.5))
    assert points(read("step,loss/train_step,loss/train_epoch\n" + lines("STEP,LOSS,\nSTEP5,,9"))) == LOSSES


def test_the_test_set_does_not_replace_the_validation_set(read):
    evaluation = " validation loss at iteration 30 on {} set | lm loss value: {} |\n"
    text = lines("iteration STEP | lm loss: LOSS") + evaluation.format("validation", 2) + evaluation.format("test", 9)
    assert points(read(text), "eval_loss") == {30: 2}


@pytest.mark.parametrize(
    "template", ["step STEP: train loss LOSS (acc LOSS)", "step STEP loss LOSS accuracy: 980/1000"]
)
def test_what_is_not_a_share_is_not_an_accuracy(read, template):
    assert "accuracy" not in read(lines(template)).curves


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("iter 1: loss 3, time 1s\niter 11: loss 2, time 50s\niter 21: loss 1, time 1s\n", 70),
        ("iteration: 1 | elapsed_time_per_iteration_ms: 1.5K | lm_loss: 2\n", 1.5),
        ("2025-01-01 10:00:00 loading\n" + lines("{'loss': LOSS, 'epoch': 0.STEP}") + "{'train_runtime': 9.0}\n", 9),
    ],
    ids=["one slow step", "thousands", "one date"],
)
def test_training_time(read, text, seconds):
    assert read(text).curve("seconds").values[-1] == seconds
