"""Jobs that cannot be right are refused before the first step, and once."""

import pytest
import torch

from support import scenarios, tiny
from support.ranks import on_ranks


@pytest.mark.parametrize("fault", ["settings", "data", "folder", "missing file"])
def test_ranks_that_differ_are_refused(short_job, tmp_path, fault):
    other_data = tiny.write_rows(tmp_path / "sums.jsonl", tiny.sum_rows(25, seed=1))
    difference, message = {
        "settings": ({"learning_rate": 0.5}, "disagree on learning_rate: rank 0 has 0.01, and rank 1 has 0.5"),
        "data": ({"data": other_data}, "disagree on data"),
        "folder": ({"output_dir": tmp_path / "elsewhere"}, "Rank 1 does not share rank 0's output_dir"),
        "missing file": ({"data": tmp_path / "absent.jsonl"}, "absent.jsonl"),
    }[fault]
    ended = on_ranks(2, scenarios.train, short_job | {"output_dir": tmp_path / "run"}, last_rank=difference).expect(2)
    assert message in ended.output
    assert ended.output.count("error:") == 1 and "Traceback" not in ended.output
    assert not tiny.checkpoint_names(tmp_path / "run")


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"nnodes": 2}, "rdzv_endpoint"),
        ({"nnodes": 2, "rdzv_endpoint": "127.0.0.1:port"}, "is not a host and port"),
        ({"nnodes": 2, "rdzv_endpoint": "127.0.0.1:29400", "node_rank": 2}, "node_rank is 2, but nnodes is 2"),
        ({"nproc_per_node": 2, "parallel": "fsdp", "optimizer": "muon"}, "does not go with"),
        ({"nproc_per_node": 2, "parallel": "fsdp", "precision": "fp16"}, "does not go with"),
        ({"nproc_per_node": 2, "parallel": "fsdp", "gradient_method": "zo"}, "does not go with"),
    ],
    ids=str,
)
def test_the_launcher_starts_no_rank_for_impossible_settings(cli, short_job, tmp_path, extra, message):
    result = cli("train", *tiny.flags(**short_job | extra, output_dir=tmp_path / "run"))
    assert result.returncode == 2 and message in result.stderr
    assert not (tmp_path / "run").exists()


def test_more_ranks_than_gpus(cli, short_job, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    result = cli("train", *tiny.flags(**short_job | {"device": "auto"}, nproc_per_node=3, output_dir=tmp_path / "run"))
    assert result.returncode == 2 and "nproc_per_node is 3, but this machine shows 2 GPUs" in result.stderr


def test_ranks_of_another_launcher_that_would_share_a_gpu():
    ended = on_ranks(2, scenarios.join_with_one_gpu).expect(1)
    assert "Ranks 0 and 1 would share one GPU" in ended.output


def test_a_rank_of_torchrun_is_not_to_start_more(cli, short_job, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    result = cli("train", *tiny.flags(**short_job, nproc_per_node=4))
    assert result.returncode == 2 and "already one of 2" in result.stderr


def test_an_audit_is_not_a_rank(cli, short_job, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    result = cli("audit", *tiny.flags(**short_job))
    assert result.returncode == 2 and "Run it alone" in result.stderr
