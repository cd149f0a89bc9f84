"""Figures that onward does not know are kept, drawn and named."""

import json
import math
import re

import pytest

from onward.report.parse import limits
from onward.report.parse.read import read_runs

VALUES = {"rewards/margins": [0.5, 1.5, 2.5], "pass@1": [1, 2, 3], "pass@8": [4, 5, 6], "aux_loss": [3, 2, 2.5]}
RECORDS = [
    {"step": row + 1, "loss": 3.0 - row} | {name: values[row] for name, values in VALUES.items()} for row in range(3)
]
LAYOUTS = {
    "state": lambda records: {"log_history": records},
    "lines": lambda records: "".join(f"{json.dumps(record)}\n" for record in records),
    "table": lambda records: "".join(
        ",".join(map(str, row)) + "\n" for row in (records[0], *(record.values() for record in records))
    ),
    "dictionaries": lambda records: "".join(f"{record}\n" for record in records),
    "printed": lambda records: "".join(
        " | ".join(f"{name} {value}" for name, value in record.items()) + "\n" for record in records
    ),
}


@pytest.fixture(params=[*LAYOUTS, "onward"])
def saved(request, write, run_folder):
    def save(records):
        if request.param != "onward":
            return write(LAYOUTS[request.param](records))
        folder = run_folder(steps=0)
        return write({"log_history": records}, f"{folder.name}/trainer_state.json").parent

    return save


def test_they_reach_read_run_by_their_own_names(saved):
    (run,) = read_runs(saved(RECORDS))
    assert {name: run.curve(name).values.tolist() for name in VALUES} == VALUES
    assert run.records() == RECORDS


def test_they_are_named_in_place_of_no_alarms(saved, cli, report, tmp_path):
    path = saved(RECORDS)
    terminal = cli("report", path, "--html", tmp_path / "page.html").stdout
    page = (tmp_path / "page.html").read_text()
    assert sorted(report(path)[0]["unchecked"]) == sorted(VALUES)
    assert "no alarms" not in (terminal + page).lower()
    assert all(name in terminal and f"<figcaption>{name} " in page for name in VALUES)


def test_a_log_that_is_wholly_understood_has_no_alarms(saved, cli):
    assert "No alarms." in cli("report", saved([{"step": step, "loss": 3 / step} for step in (1, 2, 3)])).stdout


@pytest.mark.parametrize("name", ["pass@8", "aux_loss", "reward"])
def test_a_nan_in_one_is_an_alarm(saved, report, name):
    records = [record | {name: math.nan if record["step"] == 2 else 0.5} for record in RECORDS]
    (found,) = report(saved(records))[0]["findings"]
    assert (found["kind"], found["step"], found["alarm"], name in found["message"]) == ("non_finite", 2, True, True)


def test_what_could_not_be_read_is_named_too(write, cli, report):
    path = write("step,loss,solved,note\n1,3,1 of 4,fine\n2,oops,2 of 4,fine\n3,1,3 of 4,fine\n")
    (run,) = report(path)
    assert (run["unchecked"], "'oops'" in run["warnings"][0]) == (["solved"], True)
    assert "No alarms" not in cli("report", write("step,loss\n1,3\n2,oops\n3,1\n")).stdout


@pytest.mark.parametrize(
    "text",
    [
        'step,loss,kept,kl\n1,2.5,"1,200",1.125\n',
        "step;loss;kept;kl\n1;2,5;1.200;1,125\n",
        "step 1 | loss 2.5 | kept 1,200 | kl 1.125\n",
    ],
)
def test_the_loss_shows_whether_a_comma_is_the_decimal_sign(read, text):
    assert read(text).records() == [{"step": 1, "loss": 2.5, "kept": 1200, "kl": 1.125}]


def test_settings_and_prose_are_not_metrics(read):
    opening = "dropout: 0.1\n[rank 0] model.py:12 has 124 layers\n"
    lines = "".join(f"[rank 0] step {step} loss {3 / step}\nSaved step {step} in 3 parts\n" for step in (1, 2, 3))
    assert read(opening + lines + "exact match: 0.25\n").unchecked == ("exact match",)


def test_a_known_figure_answers_to_the_log_s_name_too(read):
    run = read({"log_history": [{"step": 1, "loss": 0.5, "rewards/accuracies": 0.75, "eval_wiki_loss": 2.0}]})
    assert [run.curve(name).values.tolist() for name in ("rewards/accuracies", "eval_wiki_loss")] == [[0.75], [2]]


def test_in_a_run_s_folder_no_name_of_the_user_s_is_taken_for_another_figure(run_folder):
    folder = run_folder()
    (before,) = read_runs(folder)
    mine = ["time", "norm", "acc", "lr", "batch", "s", "mode", "method", "val_loss", "eval_f1", "train_runtime", "eta"]
    state = json.loads((folder / "trainer_state.json").read_text())
    for entry in state["log_history"][1:]:
        entry.update(dict.fromkeys([*mine, "seconds", "memory"], 100 - entry["step"]))
    (folder / "trainer_state.json").write_text(json.dumps(state))
    (run,) = read_runs(folder)
    assert list(run.unchecked) == [*mine, "logged/seconds", "logged/memory"]
    assert all(run.curve(key).values.tolist() == list(range(99, 79, -1)) for key in run.unchecked)
    known = {key: curve.values.tolist() for key, curve in run.curves.items() if key not in run.unchecked}
    assert known == {key: curve.values.tolist() for key, curve in before.curves.items()}


def test_the_page_draws_a_bounded_number_and_names_the_rest(write, cli, tmp_path):
    records = [record | {f"layer_{layer}": record["step"] for layer in range(40)} for record in RECORDS]
    records[1]["layer_39"] = math.nan
    cli("report", write({"log_history": records}), "--html", tmp_path / "page.html")
    section = (tmp_path / "page.html").read_text().partition("Other metrics")[2]
    drawn = re.findall(r"<figcaption>(\S+)", section)
    named = re.search(r"Not drawn: ([^<]+)\.<", section)[1].split(", ")
    assert (len(drawn), drawn[0], sorted(drawn + named)) == (24, "layer_39", sorted(set(records[0]) - {"step", "loss"}))


def test_past_the_limit_the_log_is_read_with_a_warning_and_a_nan_still_shows(read, monkeypatch):
    monkeypatch.setattr(limits, "OTHER_METRICS", 2)
    run = read({"log_history": [record | {"last": math.nan} for record in RECORDS]})
    assert [name in run.curves for name in ("pass@1", "pass@8", "non_finite/last")] == [True, False, True]
    assert "'pass@8'" in run.warnings[0]


def test_onward_s_own_log_is_read_as_it_was_written(run_folder, write):
    folder = run_folder(settings={"run_name": "small [124m]"})
    write({"log_history": [{"step": 1, "loss": 2.0, "latency[5m]": 0.25}]}, "run/trainer_state.json")
    (run,) = read_runs(folder)
    assert (run.name, run.curve("latency[5m]").values.tolist()) == ("small [124m]", [0.25])
