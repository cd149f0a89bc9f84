"""TensorBoard and W&B, through their real clients."""

import json
import shutil
import sys

import pytest

import onward
from support import tiny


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


def test_wandb_gets_one_run_with_each_step_once(job, tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    try:
        train_with_steps_done_twice(job, tmp_path / "run", "wandb")
    finally:
        wandb.teardown()
    files = sorted(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))
    rows = [row for path in files for row in offline_rows(path)]
    assert {path.name for path in files} == {f"run-{tiny.record(tmp_path / 'run')['id']}.wandb"}
    assert [row["train/global_step"] for row in rows] == list(range(1, 9))
    assert [row["train/loss"] for row in rows] == tiny.losses(tmp_path / "run")


def test_a_trackers_failure_stops_nothing_and_changes_no_weight(cli, job, tmp_path, monkeypatch):
    def fail(self, event):
        raise ConnectionError("the tracker is down")

    monkeypatch.setattr("tensorboard.summary.writer.event_file_writer.EventFileWriter.add_event", fail)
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
