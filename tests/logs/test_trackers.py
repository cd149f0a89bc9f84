"""TensorBoard and W&B, through their real clients."""

import json
import shutil
import sys

import pytest

import onward
from onward.logs.entry import LogEntry
from onward.logs.trackers import catch_up, make_trackers
from support import loop, tiny
from support.wandb_server import Server


def train_with_steps_done_twice(job, run, tracker):
    """As after a kill: the checkpoint of step 5 is lost, so steps 4 and 5 are done again."""
    settings = job | {"report_to": tracker, "output_dir": run, "save_steps": 3}
    onward.train(**settings, stop_at_step=5)
    shutil.rmtree(run / "checkpoints/step-00000005")
    onward.train(**settings)


def test_tensorboard_shows_one_curve_with_each_step_once(job, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train_with_steps_done_twice(job, tmp_path / "run", "tensorboard")
    events = (
        EventAccumulator(str(tmp_path / "run/tensorboard"), purge_orphaned_data=False).Reload().Scalars("train/loss")
    )
    assert [event.step for event in events] == list(range(1, 9))
    assert [event.value for event in events] == pytest.approx(tiny.losses(tmp_path / "run"))


def test_tensorboard_keeps_the_times_of_earlier_launches_and_the_files_of_others(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def times():
        (own,) = tmp_path.glob("tensorboard/events.*.onward.*")
        return [event.wall_time for event in EventAccumulator(str(own)).Reload().Scalars("train/loss")]

    others = tmp_path / "tensorboard/events.out.tfevents.1.host.2.0"
    loop.stopped(tmp_path, report_to="tensorboard", stop_at_step=4, logging_steps=1)
    others.write_text("a script's own")
    first = times()
    loop.train(tmp_path, report_to="tensorboard", logging_steps=1)
    assert len(set(first)) == 4 and times()[:4] == first and len(times()) == 8
    assert others.read_text() == "a script's own"


def test_overwriting_a_run_removes_its_events_and_nothing_else(job, tmp_path):
    events = tmp_path / "run/tensorboard"
    onward.train(**job, report_to="tensorboard", output_dir=events.parent, stop_at_step=2)
    (own,) = events.glob("events.*")
    others = [events / f"{own.name}.copy", events / "events.out.tfevents.1.host.2.0", events.parent / "notes.txt"]
    for path in others:
        path.write_text("the user's")
    onward.train(**job, seed=1, overwrite_output_dir=True, output_dir=events.parent, stop_at_step=1)
    assert not own.exists() and [path.read_text() for path in others] == ["the user's"] * 3


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A fake W&B server on loopback, which is all that the client is told of."""
    with Server() as server:
        variables = {"BASE_URL": server.url, "API_KEY": "0" * 40, "ERROR_REPORTING": "false", "MODE": "online"}
        variables |= {f"{name}_DIR": str(tmp_path / "wandb-home") for name in ("CACHE", "CONFIG", "DATA")}
        for name, value in variables.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        yield server


def test_wandb_gets_what_an_outage_kept_from_it_and_shows_how_each_launch_ended(tmp_path, server, capsys):
    def launch(**options):
        return loop.train(tmp_path / "run", report_to="wandb", logging_steps=1, save_steps=1, **options)

    def go_down_once_connected(run, micro, passes):
        tiny.wait_until(lambda: server.launches == 2)
        server.is_down = True

    def fail_in_step_8(run, micro, passes):
        if micro.step == 8:
            tiny.wait_until(lambda: server.launches == 3)
            raise ZeroDivisionError

    with pytest.raises(onward.Stopped):
        launch(stop_at_step=2, after_pass=lambda *_: tiny.wait_until(lambda: server.launches))
    assert (server.steps, server.exit_codes, server.was_preempted) == ([1, 2], [75], True)
    with pytest.raises(onward.Stopped):
        launch(stop_at_step=6, after_pass=go_down_once_connected)
    assert server.steps == [1, 2] and "wandb failed (no answer" in capsys.readouterr().err
    server.is_down = False
    (tmp_path / "run/wandb/sent.json").unlink()  # as if no launch had seen its rows delivered
    with pytest.raises(ZeroDivisionError):
        launch(after_pass=fail_in_step_8)
    assert (server.steps, server.exit_codes) == ([1, 2, 3, 4, 5, 6, 7], [75, 1])


def test_a_loop_that_is_left_by_break_is_not_finished_in_wandb(tmp_path, server):
    with onward.Run(tmp_path / "run", report_to="wandb") as run:
        for _ in run.batches(range(4), batch_size=1):
            tiny.wait_until(lambda: server.launches)
            break
    assert (server.exit_codes, server.was_preempted) == ([75], True)


def test_the_command_of_a_complete_run_sends_wandb_what_it_lacks(cli, job, tmp_path, server):
    arguments = tiny.flags(**job | {"max_steps": 3}, output_dir=tmp_path / "run")
    cli("train", *arguments)
    again = cli("train", *arguments, "--report-to", "wandb")
    assert again.returncode == 0 and "Nothing to do" in again.stderr
    assert (server.steps, server.exit_codes) == ([1, 2, 3], [0])


def test_a_complete_run_sends_what_wandb_lacks_once(tmp_path, server):
    entries = [LogEntry({"step": 1, "loss": 2.0}, 1, 1), LogEntry({"step": 1, "eval_loss": 3.0}, 1, 1)]
    (tmp_path / "wandb").mkdir()
    (tmp_path / "wandb/sent.json").write_text("a script's own")
    for _ in range(2):
        catch_up(make_trackers(["wandb"], tmp_path, "a1", None, {}), entries)
    assert (server.steps, server.exit_codes) == ([1, 1], [0])
    assert (tmp_path / "wandb/set-aside/sent.json").read_text() == "a script's own"


def test_a_run_trains_and_stops_while_wandb_is_down_from_the_start(tmp_path, server, capsys):
    server.is_down = True
    loop.stopped(tmp_path / "run", report_to="wandb", stop_at_step=7)
    assert "wandb failed" in capsys.readouterr().err and not (tmp_path / "run/wandb/sent.json").exists()


def test_a_missing_tracker_is_reported_before_the_model_is_looked_for(job, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(onward.InputError, match="pip install tensorboard"):
        onward.train(**job | {"model": tmp_path / "absent"}, report_to="tensorboard", output_dir=tmp_path / "run")


def offline_rows(path):
    """A .wandb file is a 7-byte header and then records, each behind a checksum, a length and a kind."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, block, pending = path.read_bytes(), 7, 32768, b""
    while place + 7 <= len(content):
        if block - place % block < 7:
            place += block - place % block
            continue
        length, kind = int.from_bytes(content[place + 4 : place + 6], "little"), content[place + 6]
        pending += content[place + 7 : place + 7 + length]
        place += 7 + length
        if kind in (1, 4):  # whole, or the last piece
            items, pending = Record.FromString(pending).history.item, b""
            if items:
                yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_wandb_gets_one_run_with_each_step_once(job, tmp_path, monkeypatch, server):
    monkeypatch.setenv("WANDB_MODE", "offline")
    train_with_steps_done_twice(job, tmp_path / "run", "wandb")
    files = sorted(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))
    rows = [row for path in files for row in offline_rows(path)]
    assert {path.name for path in files} == {f"run-{tiny.record(tmp_path / 'run')['id']}.wandb"}
    assert [row["train/global_step"] for row in rows] == list(range(1, 9))
    assert [row["train/loss"] for row in rows] == tiny.losses(tmp_path / "run")


def test_a_trackers_failure_stops_nothing_and_changes_no_weight(cli, job, tmp_path, monkeypatch):
    def fail(self, event):
        raise ConnectionError("the tracker is down")

    monkeypatch.setattr("tensorboard.summary.writer.record_writer.RecordWriter.write", fail)
    result = cli("train", *tiny.flags(**job, report_to="tensorboard", output_dir=tmp_path / "tracked"))
    onward.train(**job, output_dir=tmp_path / "plain")
    assert result.returncode == 0 and result.stderr.count("the tracker is down") == 1
    assert tiny.last_state(tmp_path / "tracked") == tiny.last_state(tmp_path / "plain")


@pytest.mark.parametrize(
    ("module", "settings", "extra"),
    [("wandb", {"report_to": "wandb"}, "wandb"), ("bitsandbytes", {"load_in_4bit": True, "lora_rank": 2}, "qlora")],
)
def test_a_missing_extra_names_its_install_command(job, tmp_path, monkeypatch, module, settings, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(onward.InputError, match=rf'pip install "\.\[{extra}\]"'):
        onward.train(**job, **settings, output_dir=tmp_path / "run")
