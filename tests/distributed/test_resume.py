"""Stops and resumes on several ranks. Every launch is a set of new processes."""

import json
import shutil
import signal

import pytest
import torch

from support import scenarios, tiny
from support.ranks import on_ranks


@pytest.mark.parametrize(
    ("ranks", "extra"),
    [
        (2, {"parallel": "ddp"}),
        (3, {"parallel": "ddp", "precision": "bf16"}),
        (2, {"parallel": "fsdp", "precision": "bf16", "lora_rank": 3, "lora_dropout": 0.1, "eval_fraction": 0.1}),
        (3, {"parallel": "fsdp", "eval_fraction": 0.1, "eval_steps": 1}),
    ],
    ids=str,
)
def test_stops_at_a_boundary_and_within_a_step_end_on_the_uninterrupted_bits(short_job, tmp_path, ranks, extra):
    whole, broken = (short_job | extra | {"output_dir": tmp_path / name} for name in "ab")
    on_ranks(ranks, scenarios.train, whole).expect(0)
    on_ranks(ranks, scenarios.train, broken | {"stop_at_step": 1}).expect(75)
    signalled = on_ranks(ranks, scenarios.train, broken, signal_at=(signal.SIGTERM, 1, 0)).expect(75)
    assert signalled.output.count("Stopped by SIGTERM") == 1  # although the last rank alone got it
    assert tiny.checkpoint_names(tmp_path / "b")[-1] == "step-00000001.0001"
    assert "bit for bit" in on_ranks(ranks, scenarios.train, broken).expect(0).output
    assert tiny.last_state(tmp_path / "b") == tiny.last_state(tmp_path / "a")
    assert tiny.history(tmp_path / "b") == tiny.history(tmp_path / "a")


def test_a_half_done_step_resumes_with_other_ranks_in_either_mode(short_job, odd_model, tmp_path):
    """Without dropout, a repeated or a skipped example is all that could move the weights beyond rounding."""
    job = short_job | {"model": odd_model, "max_steps": 5, "adam_epsilon": 1e-3}
    on_ranks(1, scenarios.train, job | {"output_dir": tmp_path / "a"}).expect(0)
    job |= {"output_dir": tmp_path / "b"}
    starts = [(1, "auto", (0, 1)), (3, "ddp", (1, 1)), (2, "fsdp", (3, 1)), (3, "fsdp", (4, 1))]
    for ranks, mode, (step, passes) in starts:
        on_ranks(ranks, scenarios.train, job | {"parallel": mode}, stop_at=(step, passes)).expect(75)
        assert tiny.checkpoint_names(tmp_path / "b")[-1] == f"step-{step:08d}.{passes:04d}"
    shutil.copytree(tmp_path / "b", tmp_path / "c")
    for ranks, name in ((1, "b"), (2, "c")):
        last = {"output_dir": tmp_path / name, "parallel": "ddp" if ranks > 1 else "auto"}
        assert "not bitwise identical" in on_ranks(ranks, scenarios.train, job | last).expect(0).output
        found, wanted = tiny.final_weights(tmp_path / name), tiny.final_weights(tmp_path / "a")
        torch.testing.assert_close(found, wanted, rtol=0, atol=1e-6)
        assert tiny.losses(tmp_path / name) == pytest.approx(tiny.losses(tmp_path / "a"), rel=1e-5)
        assert tiny.losses(tmp_path / name, "total_tokens") == tiny.losses(tmp_path / "a", "total_tokens")


def test_a_rank_killed_in_a_save_leaves_no_checkpoint_and_the_job_resumes(cli, short_job, tmp_path):
    job = short_job | {"parallel": "fsdp", "save_steps": 1, "output_dir": tmp_path / "run"}
    ended = on_ranks(2, scenarios.train, job, dies_saving="step-00000002")
    assert ended.codes == [1, -signal.SIGKILL]
    assert "lost its connection" in ended.output and "Traceback" not in ended.output
    assert tiny.checkpoint_names(tmp_path / "run") == ["step-00000001"]
    assert "Resuming from step 1 " in on_ranks(2, scenarios.train, job).expect(0).output

    assert cli("verify", tmp_path / "run").returncode == 0
    assert cli("export", tmp_path / "run", "--to", tmp_path / "copy" / "final").returncode == 0
    torch.testing.assert_close(tiny.final_weights(tmp_path / "copy"), tiny.final_weights(tmp_path / "run"))
    last = tmp_path / "run" / "checkpoints" / "step-00000004"
    assert "tensors-00001-000.safetensors" in json.loads((last / "manifest.json").read_text())["files"]
    (last / "tensors-00001-000.safetensors").unlink()
    assert cli("verify", tmp_path / "run").returncode == 1


def test_every_rank_knows_the_last_checkpoint_and_has_its_environment_recorded(short_job, tmp_path):
    settings = short_job | {"output_dir": tmp_path, "save_steps": 1, "parallel": "ddp"}
    failed = on_ranks(2, scenarios.train_unlike_ranks, settings, threads=1, runs_out_in_step=3)
    assert failed.codes == [1, 1] and "The checkpoint step-00000002 is whole" in failed.outputs[1]
    resumed = on_ranks(2, scenarios.train_unlike_ranks, settings, threads=2).expect(0)
    assert "threads: was 1, now [1, 2]" in resumed.output and "bit for bit" not in resumed.output
    assert tiny.record(tmp_path)["starts"][-1]["environment"]["threads"] == [1, 2]
