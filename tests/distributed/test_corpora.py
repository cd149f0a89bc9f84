"""Ranks share the first tokenizing, log a mix as one process does, and stop together at a damaged block."""

import json

import pytest

import onward
from onward.data.cache import cache_folder
from support import shards, tiny
from support.ranks import on_ranks


def test_two_ranks_on_a_mix_with_a_cache_that_gets_damaged(odd_model, tmp_path, monkeypatch, no_report):
    texts = [row["prompt"] for row in tiny.sum_rows(40, seed=1)]
    data = [
        {"path": shards.write_megatron(tmp_path / "web.bin", shards.documents_of(texts)), "token_weight": 1},
        {"path": str(tiny.write_rows(tmp_path / "sums.jsonl", tiny.sum_rows(30))), "token_weight": 2},
    ]
    job = {
        "model": str(odd_model),
        "data": data,
        "max_length": 80,
        "batch_size": 10,
        "max_steps": 4,
        "logging_steps": 1,
    }
    job |= {"precision": "fp32", "fast_path": False, "micro_batch_tokens": 160}
    onward.train(**job, output_dir=tmp_path / "one")
    monkeypatch.setenv("ONWARD_CACHE", str(tmp_path / "cache"))
    (config := tmp_path / "job.yaml").write_text(
        json.dumps(job | {"parallel": "fsdp", "output_dir": str(tmp_path / "two")})
    )

    on_ranks(2, shards.train_as_large, config, "--stop-at-step", 1).expect(75)
    [tokens] = (path for path in cache_folder().glob("*/tokens.bin") if path.stat().st_size)
    tokens.write_bytes(tokens.read_bytes()[:-64] + bytes(64))
    ended = on_ranks(2, shards.train_as_large, config).expect(75)
    assert ended.output.count("is damaged") == 1 and "Traceback" not in ended.output
    on_ranks(2, shards.train_as_large, config).expect(0)
    for ours, theirs in zip(tiny.history(tmp_path / "two"), tiny.history(tmp_path / "one"), strict=True):
        assert "source/web/loss" in ours and ours == pytest.approx(theirs, rel=1e-4)
