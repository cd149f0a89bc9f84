"""Under fsdp the ranks start from one process's weights, and none of them holds all."""

import json
import sys

import pytest
import torch
from safetensors.torch import load_file

from support import scenarios, tiny
from support.ranks import on_ranks


def test_shards_hold_the_weights_that_one_process_starts_from(short_job, tmp_path):
    job = {key: short_job[key] for key in ("model", "data", "precision")}
    labels = tiny.write_rows(tmp_path / "labels.jsonl", [{"text": str(n), "label": n % 3} for n in range(6)])
    gpt2 = tiny.write_model(tmp_path / "gpt2", "gpt2")  # its blocks initialise their children's weights again
    experts = tiny.write_model(tmp_path / "experts", "mixtral", num_local_experts=4)  # stored one by one
    pickled = tiny.write_model(tmp_path / "pickled", "mistral")
    torch.save(load_file(pickled / "model.safetensors"), pickled / "pytorch_model.bin")
    (pickled / "model.safetensors").unlink()
    jobs = {
        "tied": job,
        "scratch": job | {"from_scratch": True},
        "gpt2-scratch": job | {"model": gpt2, "from_scratch": True},
        "experts": job | {"model": experts},
        "lora": job | {"lora_rank": 2, "precision": "bf16", "lora_modules_to_save": "lm_head,down_proj"},
        "classifier": job | {"task": "classify", "data": labels, "lora_rank": 2},
        "pickled": job | {"model": pickled},
    }
    for ranks in (1, 3):
        (tmp_path / str(ranks)).mkdir()
        ended = on_ranks(ranks, scenarios.start_weights, jobs, tmp_path / str(ranks)).expect(0)
    for name in jobs:
        found, wanted = (torch.load(tmp_path / ranks / name) for ranks in "31")
        torch.testing.assert_close(found, wanted, rtol=0, atol=0, msg=lambda text, name=name: f"{name}: {text}")
    warnings = [line for line in ended.outputs[0].splitlines() if "loads the whole" in line]
    assert len(warnings) == 1 and "not in safetensors files" in warnings[0]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of resident memory from /proc")
def test_no_rank_holds_the_whole_model_while_it_loads_or_its_whole_gradient(short_job, tmp_path):
    model = tiny.write_model(tmp_path / "big", "mistral", hidden_size=256, intermediate_size=1024, num_hidden_layers=20)
    small = {key: short_job[key] for key in ("model", "data", "precision")}
    jobs = [small | {"model": model}, small | {"model": model, "from_scratch": True}]
    ended = on_ranks(3, scenarios.loading_memory, small, jobs).expect(0)
    rises = [rise for output in ended.outputs for rise in json.loads(output.splitlines()[-1])]
    whole = (model / "model.safetensors").stat().st_size
    assert whole / 4 < max(rises) < 0.6 * whole

    one, three = json.loads(on_ranks(2, scenarios.backward_memory, jobs[0]).expect(0).outputs[0].splitlines()[-1])
    assert three < one + whole / 4
