"""`onward compare`. All but one test call the children's work in this process, which saves importing torch."""

import csv
import gc
import json
import signal
import statistics

import pytest

from onward.compare import experiment, worker
from onward.report.parse.read import read_runs
from support import SHARED, tiny
from support.tiny import flags

HEADER = "method,step,train_loss,val_loss,val_accuracy,elapsed_train_s,peak_memory_mb,step_flops,grad_norm"


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    def call(function, **arguments):
        return getattr(worker, function)(**json.loads(json.dumps(arguments)))

    monkeypatch.setattr(experiment, "call_in_child", call)
    gc.freeze()  # or each trace would search the objects of all imports for tensors
    yield
    gc.unfreeze()


@pytest.fixture
def short(job, tmp_path):
    settings = {key: value for key, value in job.items() if key != "precision"}
    settings |= {"max_steps": 4, "eval_steps": 2, "eval_fraction": 0.1, "batch_size": 3, "fast_path": False}
    return settings | {"output_dir": tmp_path / "out"}


def metrics(output_dir, name="metrics.csv"):
    by_method = {}
    with (output_dir / "compare" / name).open() as file:
        for row in csv.DictReader(file):
            by_method.setdefault(row.pop("method"), []).append({k: float(v) if v else None for k, v in row.items()})
    return by_method


def column(rows, name):
    return [row[name] for row in rows]


def without_readings(rows):
    return [row | {"elapsed_train_s": 0, "peak_memory_mb": 0} for row in rows]


def run_of(output_dir, name):
    return output_dir / "compare" / "runs" / name


def same_weights(one, other):
    one, other = tiny.final_weights(one), tiny.final_weights(other)
    return one and one.keys() == other.keys() and all(one[key].equal(other[key]) for key in one)


def test_four_methods_from_the_same_weights_and_train_in_the_same_folder(cli, short):
    out, settings = short["output_dir"], flags(**short | {"optimizer": "muon", "fast_path": True})
    result = cli("compare", *settings)
    assert result.returncode == 0, result.stderr
    assert (out / "compare" / "metrics.csv").read_text().splitlines()[0] == HEADER
    rows = metrics(out)
    assert list(rows) == [run.name for run in read_runs(out / "compare" / "metrics.csv")]
    assert list(rows) == ["bp", "bp_checkpoint", "fmad", "zo"]
    for method, own in rows.items():
        assert column(own, "step") == [0, 2, 4] and own[0] == rows["bp"][0]
        assert 0 == own[0]["elapsed_train_s"] < own[1]["elapsed_train_s"] < own[2]["elapsed_train_s"]
        assert own[0]["train_loss"] is own[0]["peak_memory_mb"] is own[0]["step_flops"] is None
        assert f"\n{method} " in result.stdout
    assert same_weights(run_of(out, "bp-seed-42"), run_of(out, "bp_checkpoint-seed-42"))
    assert column(rows["zo"], "val_loss") == pytest.approx(column(rows["fmad"], "val_loss"), abs=2e-3)
    assert "bp and bp_checkpoint reached the lowest validation loss" in result.stdout
    page = (out / "compare" / "report.html").read_text()
    assert all(words in page for words in ("against steps", "against time", "against FLOPs", "Peak memory", "Cosine"))

    # Measuring changes nothing, and the comparison does not stand in train's way.
    assert cli("train", *settings, "--gradient-method", "zo").returncode == 0
    assert same_weights(out, run_of(out, "zo-seed-42"))
    losses, counts = tiny.losses(out), tiny.losses(out, "supervised_tokens")
    mean = statistics.fmean(losses[2:], [counts[2] - counts[1], counts[3] - counts[2]])
    assert rows["zo"][2]["train_loss"] == pytest.approx(mean)
    assert rows["zo"][2]["grad_norm"] == tiny.losses(out, "grad_norm")[-1]


@pytest.mark.shared
def test_the_header_is_the_reference_s():
    assert HEADER in (SHARED / "reference" / "gradient_methods.csv").read_text().splitlines()


def test_flops_match_the_closed_form_and_memory_falls_in_the_known_order(cli, tmp_path):
    length, examples, hidden, inner, vocabulary, blocks = 64, 4, 32, 48, 260, 2
    rows = [{"text": chr(ord("a") + number) * (length - 1)} for number in range(10)]
    settings = flags(
        model=tiny.write_model(tmp_path / "model"),
        data=tiny.write_rows(tmp_path / "rows.jsonl", rows),
        eval_fraction=0.2,
        max_length=length,
        batch_size=examples,
        max_steps=1,
        optimizer="sgd",
        fast_path=False,
        output_dir=tmp_path / "out",
    )
    assert cli("compare", *settings).returncode == 0
    last = {method: own[-1] for method, own in metrics(tmp_path / "out").items()}
    tokens = examples * length
    linear = 2 * tokens * blocks * hidden * (2 * hidden + 2 * hidden // 2 + 3 * inner)
    head = 2 * (tokens - examples) * hidden * vocabulary
    attention = 4 * tokens * blocks * length * hidden
    forward = linear + head + attention
    backprop = 3 * forward + attention / 2  # the fused kernel forms the scores again
    last_products = 2 * tokens * blocks * inner * hidden  # recomputation stops once it has their inputs
    expected = {
        "bp": backprop,
        "bp_checkpoint": backprop + linear + attention - last_products,
        "fmad": 3 * forward,  # a product's tangent is two products
        "zo": 2 * forward,
    }
    assert {method: row["step_flops"] for method, row in last.items()} == pytest.approx(expected, rel=1e-3)
    memory = {method: row["peak_memory_mb"] for method, row in last.items()}
    assert memory["zo"] < memory["bp_checkpoint"] < memory["bp"] and memory["zo"] < memory["fmad"]


def test_learning_rates_seeds_and_the_cosine(cli, classify_job, tmp_path):
    out = tmp_path / "out"
    settings = classify_job | {"max_steps": 1, "warmup_steps": 0, "eval_fraction": 0.2, "output_dir": out}
    settings |= {"lora_rank": 1, "lora_target_modules": "value", "directions": 12, "batch_size": 2}
    result = cli("compare", *flags(**settings), "--methods", "zo,zo@0", "--seeds", "1,2", "--json")
    assert result.returncode == 0, result.stderr
    moving, still = json.loads(result.stdout)["methods"]
    assert (moving["learning_rate"], still["learning_rate"], still["method"]) == (1e-2, 0, "zo@0")
    seeds = [metrics(out, f"metrics_seed{seed}.csv") for seed in (1, 2)]
    assert all(
        rows["zo@0"][0]["val_loss"] == rows["zo@0"][1]["val_loss"] != rows["zo"][1]["val_loss"] for rows in seeds
    )
    losses = [rows["zo"][1]["val_loss"] for rows in seeds]
    assert moving["val_loss"] == pytest.approx({"mean": statistics.mean(losses), "std": statistics.stdev(losses)})
    assert metrics(out)["zo"][1]["val_loss"] == pytest.approx(statistics.mean(losses))
    trained = 2 * 2 * 32 + 2 * 32 + 2
    assert moving["cosine"] == pytest.approx((12 / (12 + trained + 1)) ** 0.5, rel=0.5)
    assert "range over the seeds" in (out / "compare" / "report.html").read_text()
    (out / "compare/metrics_seed_notes.csv").write_text("a user's own")
    assert cli("compare", *flags(**settings), "--methods", "zo", "--seeds", "1").returncode == 0
    assert [path.name for path in out.glob("compare/metrics_seed*")] == ["metrics_seed_notes.csv"]


def test_stop_at_step_takes_every_method_there_and_the_same_command_finishes(cli, short, tmp_path):
    command = ("compare", *flags(**short), "--methods", "bp,zo")
    stopped = cli(*command, "--stop-at-step", 3)
    assert stopped.returncode == 75 and "not reached the last step, 4: bp, zo." in stopped.stdout
    assert cli(*command, "--stop-at-step", 3).returncode == 0
    assert cli(*command, "--methods", "zo", "--output-dir", tmp_path / "whole").returncode == 0
    assert without_readings(metrics(short["output_dir"])["zo"]) == without_readings(metrics(tmp_path / "whole")["zo"])
    assert cli(*command).returncode == 0
    assert len(tiny.record(run_of(short["output_dir"], "zo-seed-42"))["starts"]) == 2
    changed = cli(*command, "--batch-size", 5)
    assert changed.returncode == 2 and "batch_size: was 3, now 5" in changed.stderr


def test_a_signal_reaches_the_method_s_own_process_which_saves(short):
    run = run_of(short["output_dir"], "zo-seed-42")
    process = tiny.start_onward("compare", *flags(**short | {"max_steps": 10**4, "save_steps": 2}), "--methods", "zo")
    try:
        tiny.wait_until(lambda: tiny.checkpoint_names(run), process)
        process.send_signal(signal.SIGTERM)
        _, stderr = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 75, stderr
    assert tiny.record(run)["starts"][-1]["outcome"] == "stopped: SIGTERM"
    assert list(metrics(short["output_dir"])) == ["zo"]


def test_a_method_that_diverges_is_reported_and_the_others_still_run(cli, short):
    result = cli(
        "compare", *flags(**short | {"max_steps": 6, "eval_steps": 6, "zo_epsilon": 1e38}), "--methods", "zo,bp"
    )
    assert result.returncode == 1 and "zo-seed-42 failed: The loss or its gradient was not finite" in result.stdout
    assert column(metrics(short["output_dir"])["bp"], "step") == [0, 6]


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        (("--methods", "bp,mezo"), "bp_checkpoint, fmad, zo"),
        (("--methods", "zo@fast"), "zo@1e-3"),
        (("--methods", "zo@1e-3,zo@0.001"), "twice"),
        (("--methods", ","), "empty"),
        (("--seeds", "1,-2"), "whole numbers"),
        (("--precision", "fp16"), "Use precision: fp32"),
        (("--parallel", "fsdp"), "Use parallel: ddp"),
        (("--compile", "--fast-path"), "compile auto"),
        (("--eval-fraction", "0"), "eval_data"),
        (("--data", "absent.jsonl"), "absent.jsonl"),
    ],
    ids=str,
)
def test_what_cannot_be_right_is_refused_before_any_method_runs(cli, short, extra, words):
    result = cli("compare", *flags(**short), *extra)
    assert result.returncode == 2 and words in result.stderr
    assert not short["output_dir"].exists()
