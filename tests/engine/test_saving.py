"""When a run saves, what a stop within a step stores, and which checkpoint is the best."""

import signal
from types import SimpleNamespace

import pytest

import onward
from onward.checkpoint import run_dir
from onward.engine import triggers
from onward.settings.load import load_record_settings
from onward.train.trainer import Trainer
from support import loop, tiny


@pytest.mark.parametrize(
    ("save_minutes", "save_seconds", "interval"), [(None, 1, 600), (None, 80, 2000), (3, 80, 180)], ids=str
)
def test_the_default_time_between_saves_follows_their_cost(monkeypatch, save_minutes, save_seconds, interval):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(triggers, "time", clock)
    timer = triggers.Timer(load_record_settings({"save_minutes": save_minutes}), started=0)
    timer.save_seconds = save_seconds
    clock.monotonic = lambda: interval - 1
    assert not timer.save_is_due
    clock.monotonic = lambda: interval + 1
    assert timer.save_is_due


@pytest.mark.parametrize(
    ("metric", "greater_is_better", "best"),
    [("accuracy", None, 2), ("perplexity", None, 5), ("loss", True, 2), ("knack", True, 2), ("knack", False, 5)],
)
def test_the_best_checkpoint_follows_the_metrics_direction(tmp_path, metric, greater_is_better, best):
    def evaluate(run, micro, number):
        if micro.last:
            run.log(**{f"eval_{metric}": {2: 9.0, 5: 1.0}.get(micro.step, 4.0)})

    options = {"metric_for_best_model": metric, "greater_is_better": greater_is_better, "save_total_limit": 1}
    loop.stopped(tmp_path, **options, after_pass=evaluate, stop_at_step=3)
    loop.train(tmp_path, **options, after_pass=evaluate)
    assert tiny.checkpoint_names(tmp_path) == [f"step-{best:08d}", "step-00000008"]


def test_a_metric_of_unknown_direction_is_refused(tmp_path):
    with pytest.raises(onward.InputError, match="greater_is_better"):
        loop.train(tmp_path, metric_for_best_model="knack")


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(
    ("bytes_per_second", "stop_in_step", "stored"),
    [(1.0, 3, "step-00000002"), (1e12, 3, "step-00000002.0001"), (1.0, 1, "step-00000000.0001")],
    ids=["slow disk", "fast disk", "first step of a launch"],
)
def test_a_stop_within_a_step_stores_its_start_where_that_is_quicker(
    job, tmp_path, monkeypatch, ends_the_same, bytes_per_second, stop_in_step, stored
):
    settings = job | {"max_steps": 4, "eval_fraction": 0.1, "eval_steps": 2}
    onward.train(**settings, output_dir=tmp_path / "whole")
    accumulate = Trainer.accumulate

    def accumulate_and_stop(trainer, micro):
        accumulate(trainer, micro)
        if micro.step == stop_in_step:
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(run_dir, "_try_commit_protocol", lambda probe: bytes_per_second)
        patch.setattr(Trainer, "accumulate", accumulate_and_stop)
        assert onward.train(**settings, output_dir=tmp_path / "run").status == "stopped"
    assert tiny.checkpoint_names(tmp_path / "run")[-1] == stored
    onward.train(**settings, output_dir=tmp_path / "run")
    ends_the_same(tmp_path / "run", tmp_path / "whole")
