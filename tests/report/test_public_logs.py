"""Real logs, as their authors saved them."""

import json

import pytest

from support import SHARED

pytestmark = pytest.mark.shared


def alarms(run):
    return {found["kind"] for found in run["findings"] if found["alarm"]}


def test_every_log_gives_its_known_answers(report):
    for name, expected in json.loads((SHARED / "logs" / "expected.json").read_text()).items():
        runs = report(SHARED / "logs" / name)
        assert len(runs) == expected.pop("runs", 1), name
        assert {key: runs[0][key] for key in expected} == pytest.approx(expected, rel=1e-8), name


def test_alarms_are_raised_on_the_runs_that_went_wrong_and_on_no_others(report):
    runs = [run for run in report(SHARED / "logs", SHARED / "reference") if run["format"] != "wandb_export"]
    assert {run["name"]: alarms(run) for run in runs if alarms(run)} == {
        "hf_state_diverged.json": {"divergence", "spike"},
        "hf_state_dpo_nan_rewards.json": {"non_finite"},
        "hf_state_eval_loss_nan.json": {"non_finite"},
        "hf_state_grpo_loss_zero.json": {"truncated_replies"},
        "nanogpt_stdout.log": {"spike", "overfitting"},
        "fmad": {"no_learning"},
        "zo": {"no_learning"},
    }


def test_the_reference_records(report):
    trace, *methods, pretraining, audit, state = report(SHARED / "reference")
    assert (trace["samples"], round(trace["peak_memory_bytes"] / 2**20, 3)) == (1000, 430.597)
    assert [round(method["last_accuracy"], 3) for method in methods] == [0.541, 0.251, 0.251]
    assert (audit["cases"], audit["exact_cases"]) == (35, 10)
    assert (pretraining["points"], pretraining["tokens_per_step"], pretraining["devices"]) == (96, 4_194_304, 512)
    assert round(pretraining["device_hours"], 1) == 6578.7
    assert round(pretraining["tokens_per_second_per_device"], 1) == 2110.3
    assert list(pretraining["schedule"].values()) == ["cosine", 2.2909e-5, 201, 11921, 0]
    assert (state["points"], state["tokens"], state["last_loss"]) == (130, 164_082_525, 0.9654)
    assert round(state["peak_memory_bytes"] / 2**30, 2) == 211.16
    assert list(state["schedule"].values()) == ["cosine", 5e-6, 100, 1945, 0.14]
