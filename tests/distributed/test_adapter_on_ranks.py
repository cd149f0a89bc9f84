"""Going on from an adapter with the model in shards."""

import pytest
import torch

import onward
from support import scenarios, tiny
from support.ranks import on_ranks


@pytest.mark.parametrize("settings", [{"lora_rank": 4}, {}], ids=["continued", "merged"])
def test_shards_go_on_from_an_adapter_as_one_rank_does(short_job, odd_model, tmp_path, no_report, settings):
    job = short_job | {"model": odd_model, "optimizer": "sgd", "max_steps": 1, "learning_rate": 0.5}
    onward.train(**job, lora_rank=3, lora_modules_to_save="embed_tokens", output_dir=tmp_path / "first")
    job |= settings | {"model": tmp_path / "first"}
    onward.train(**job, output_dir=tmp_path / "one")
    on_ranks(2, scenarios.train, job | {"parallel": "fsdp", "output_dir": tmp_path / "two"}).expect(0)
    torch.testing.assert_close(tiny.final_weights(tmp_path / "two"), tiny.final_weights(tmp_path / "one"))
