import shutil

import pytest
import torch

import onward
from onward.checkpoint.run_record import read_record
from support import scenarios, tiny
from support.ranks import on_ranks, torchrun_variables
from support.users_code import Watcher

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture(scope="module")
def whole(coded_job, tmp_path_factory):
    return onward.train(**coded_job, output_dir=tmp_path_factory.mktemp("whole") / "run").output_dir


def same_weights(one, other):
    torch.testing.assert_close(tiny.final_weights(one), tiny.final_weights(other), rtol=0, atol=0)


def test_callbacks_see_every_step_and_change_no_bit(job, tmp_path):
    class Saver:
        def on_step_end(self, view):
            if view.step == 3:
                view.save()

    job |= {"eval_fraction": 0.1, "max_steps": 4, "eval_steps": 2, "logging_steps": 2}
    watcher = Watcher()
    onward.train(**job, output_dir=tmp_path / "plain")
    onward.train(**job, callbacks=[watcher, Saver], output_dir=tmp_path / "watched")
    same_weights(tmp_path / "plain", tmp_path / "watched")
    assert "".join(f"{kind[0]}{step} " for kind, step in watcher.calls) == "e0 s1 s2 e2 s3 s4 e4 "
    assert tiny.losses(tmp_path / "watched", "calls") == [2.5, 5.5]
    assert tiny.losses(tmp_path / "watched", "eval_calls") == [1, 4, 7]
    assert "step-00000003" in tiny.checkpoint_names(tmp_path / "watched")


def test_a_callback_finishes_the_run_with_an_evaluation(job, tmp_path):
    class Enough:
        def on_step_end(self, view):
            view.log(seen=view.metrics["loss"])
            if view.step == 3:
                view.finish()

    result = onward.train(**job, eval_fraction=0.1, callbacks=Enough(), output_dir=tmp_path / "run")
    assert (result.status, result.step, result.total_steps) == ("complete", 3, 8)
    assert tiny.losses(result.output_dir, "seen") == tiny.losses(result.output_dir)
    assert tiny.history(result.output_dir)[-1].keys() >= {"eval_loss"}
    assert tiny.history(result.output_dir)[-1]["step"] == 3


def test_it_stops_early_and_the_best_model_is_final(cli, coded_job, whole, tmp_path):
    record = read_record(whole)
    assert (record.status, record.step, record.best_step, record.final.step) == ("complete", 4, 2, 2)
    assert cli("export", whole, "--step", 2, "--to", tmp_path / "second/final").returncode == 0
    same_weights(whole, tmp_path / "second")
    assert cli("verify", whole).returncode == 0

    job = coded_job | {"output_dir": shutil.copytree(whole, tmp_path / "run")}
    assert "Nothing to do" in cli("train", *tiny.flags(**job)).stderr
    onward.train(**job | {"load_best_model_at_end": False})
    assert read_record(tmp_path / "run").final.step == 4
    more = cli("train", *tiny.flags(**job | {"early_stopping_patience": 3}, allow_changes="early_stopping_patience"))
    assert (read_record(tmp_path / "run").step, read_record(tmp_path / "run").final.step) == (8, 5)
    assert "was better, 9, at step 0" in more.stderr


@pytest.mark.parametrize(
    ("fault", "saved"),
    [("step:3", 3), ("evaluate:4", 4), ("loss:4", 3), ("stop:2", 2)],
)
def test_a_fault_or_a_stop_loses_no_step_and_the_run_ends_the_same(
    cli, coded_job, whole, tmp_path, monkeypatch, fault, saved
):
    flags = tiny.flags(**coded_job, output_dir=tmp_path)
    monkeypatch.setenv("FAULT", fault)
    ended = cli("train", *flags)
    assert ended.returncode == (75 if "stop" in fault else 1)
    assert "stop" in fault or "users_code.py, line 18: raise RuntimeError" in ended.stderr
    assert tiny.checkpoint_names(tmp_path)[-1] == f"step-{saved:08d}"
    monkeypatch.delenv("FAULT")
    assert "bit for bit" in cli("train", *flags).stderr
    assert tiny.history(tmp_path) == tiny.history(whole)
    same_weights(tmp_path, whole)
    assert saved == 4 or tiny.last_state(tmp_path) == tiny.last_state(whole)


def test_a_fault_on_one_rank_is_saved_by_all(coded_job, tmp_path):
    def launch(name, fault=""):
        settings = coded_job | {"parallel": "fsdp", "output_dir": tmp_path / name}
        return on_ranks(2, scenarios.train, settings, variables=lambda *at: torchrun_variables(*at) | {"FAULT": fault})

    launch("a").expect(0)
    for fault, saved in (("loss:2", 1), ("step:3", 3)):
        assert launch("b", fault).expect(1).output.count("line 18: raise RuntimeError") == 1
        assert tiny.checkpoint_names(tmp_path / "b")[-1] == f"step-{saved:08d}"
    launch("b").expect(0)
    assert tiny.last_state(tmp_path / "b") == tiny.last_state(tmp_path / "a")
    assert tiny.history(tmp_path / "b") == tiny.history(tmp_path / "a")


def test_state_is_dropped_only_when_that_is_allowed(job, tmp_path):
    job |= {"max_steps": 2, "output_dir": tmp_path / "run"}
    onward.train(**job, callbacks=Watcher, stop_at_step=1)
    with pytest.raises(onward.InputError, match="Watcher is gone"):
        onward.train(**job)
    assert onward.train(**job, allow_changes="callbacks").status == "complete"


def callback(**methods):
    return type("Mine", (), methods)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"callbacks": print}, "neither on_step_end nor on_evaluate"),
        ({"callbacks": callback(on_step_end=lambda self, args, state, control: None)}, "with the view alone"),
        ({"callbacks": callback(on_evaluate=print, on_log=print)}, "on_log, which onward would never call"),
        ({"callbacks": callback(on_evaluate=print, state_dict=dict)}, "only one of"),
        ({"callbacks": callback(on_step_end=lambda self, view: view.log(loss=1))}, "logs already.\n  at .*, line"),
        ({"callbacks": callback(on_step_end=print, state_dict=object, load_state_dict=print)}, "Cannot store"),
        ({"early_stopping_patience": 1}, "no held-out data"),
        (
            {"callbacks": callback(on_evaluate=id), "eval_fraction": 0.1, "metric_for_best_model": "f1"},
            "no evaluation gives eval_f1",
        ),
    ],
)
def test_what_would_do_nothing_or_harm_is_refused(job, tmp_path, settings, message):
    with pytest.raises(onward.OnwardError, match=message):
        onward.train(**job | settings, output_dir=tmp_path / "run")
