"""What drives the parts of `make check-gpu`. tests/null_gpu runs its trials."""

import argparse
import importlib
import json
import os

import pytest

from support import PROJECT


@pytest.fixture
def check_gpu(monkeypatch):
    monkeypatch.syspath_prepend(PROJECT / "benchmarks")
    return importlib.import_module("check_gpu")


@pytest.fixture
def race(check_gpu, monkeypatch, tmp_path):
    """Runs the part full-1b on a script in place of the trials, beside an earlier part's figures."""

    def run(script):
        (tmp_path / "trials.py").write_text(f"import json, os, sys, time\ntrainer = sys.argv[1]\n{script}")
        monkeypatch.setattr(check_gpu, "TRIALS", tmp_path / "trials.py")
        options = argparse.Namespace(figures=tmp_path / "figures.json", layers=0, steps=1)
        options.figures.write_text('{"doctor": {"status": "ok"}}')
        part = check_gpu.Part("full-1b", options, dict(os.environ))
        is_sound = check_gpu.PARTS["full-1b"](part)
        part.save()
        document = json.loads(options.figures.read_text())
        assert document["doctor"] == {"status": "ok"}
        return is_sound, document["full-1b"]

    return run


def test_onwards_defaults_are_set_against_each_rivals_best(race):
    is_sound, figures = race("""
speeds = {"onward": [300], "onward_not_deterministic": [900], "trainer": [100, 150, 120], "trainer_compiled": [250]}
for speed in speeds.get(trainer, [0]):
    print(json.dumps({"choice": "any", "parameters": 1, "tokens_per_second": speed}))
""")
    assert is_sound and figures["onward_times"] == {"trainer": 2.0, "trainer_compiled": 1.2}
    assert figures["meets_goal"] is False


def test_a_trial_that_crashes_keeps_its_figures_and_its_last_lines(race):
    is_sound, figures = race("""
print(json.dumps({"choice": "any", "parameters": 1, "tokens_per_second": 5}))
sys.exit("illegal address" if trainer == "onward" else 0)
""")
    figure, failure = figures["trials"]["onward"]
    assert not is_sound and (figure["tokens_per_second"], failure["last_lines"]) == (5, ["illegal address"])


def test_a_trial_that_hangs_is_cut_off(race, check_gpu, monkeypatch):
    monkeypatch.setattr(check_gpu, "PART_SECONDS", 0.5)
    is_sound, figures = race("time.sleep(600)")
    assert not is_sound and "time" in figures["trials"]["model"][-1]["error"]
