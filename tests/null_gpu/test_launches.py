"""How often a step calls on the device, and waits for it. benchmarks/launches.py prints the figures."""

import numpy as np
import pytest
import torch

from onward.models.fast import parity_check
from onward.models.kinds import CAUSAL_LM
from onward.models.loading import ModelSpec
from onward.planner.plan import propose
from onward.recipe.inputs import load_inputs
from onward.settings.load import load_settings
from onward.train.job import open_job
from support import null_gpu, tiny

pytestmark = pytest.mark.null_gpu

QWEN_SMALL = {
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}
LIKE_GSM8K = np.random.default_rng(0).lognormal(np.log(180), 0.35, 64).astype(int).tolist()


def third_step(settings):
    """The counts of its micro-batches, and of its update."""
    with open_job(load_settings(None, settings), 0) as job:
        within = []
        for micro in job.trainer.loop.micro_batches():
            with null_gpu.counting() as counts:
                job.trainer.accumulate(micro)
            within += [counts] * (micro.step == 3)
            if micro.last:
                with null_gpu.counting() as update:
                    job.trainer.update(micro.step)
                if micro.step == 3:
                    return within, update, job.plan
    pytest.fail("the job has fewer than three steps")


def needs_flash_attention():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("without flash attention, a block's launches depend on the lengths of its documents")


@pytest.mark.parametrize(("settings", "most"), [({}, 1900), ({"lora_rank": 16}, 2400)], ids=["dense", "lora"])
def test_a_step_of_24_layers_takes_few_launches_and_waits_only_at_its_end(full_size_job, capsys, settings, most):
    needs_flash_attention()
    (within,), update, plan = third_step(full_size_job("qwen2", QWEN_SMALL, LIKE_GSM8K, **settings))
    assert within.launches + update.launches <= most and update.launches < 150
    assert not within.waits and update.syncs <= 2
    assert within.triton >= 24 * 4 + 5  # both passes of the rotary embedding and the gate, and the loss's blocks
    assert "on cuda in bf16, compiled" in plan.reasons["fast_path"] and "uncompiled" not in capsys.readouterr().err


def test_a_step_with_experts_never_reads_its_routing(full_size_job, capsys):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("torch has no grouped kernel for this GPU, and reads the experts' counts for its loop")
    experts = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 304, "output_router_logits": True}
    (within,), update, _ = third_step(full_size_job("qwen3_moe", QWEN_SMALL | experts, LIKE_GSM8K))
    assert within.launches + update.launches <= 4600 and not within.waits
    assert "uncompiled" not in capsys.readouterr().err


def test_a_compiled_norm_serves_a_large_micro_batch_that_is_recomputed(full_size_job, capsys):
    config = tiny.SIZES | {"hidden_size": 2048, "num_hidden_layers": 1, "head_dim": 64}
    settings = full_size_job("gemma", config, [500] * 48, activation_checkpointing="full", precision="fp16")
    (within,), _, plan = third_step(settings)
    assert plan.choices.compile and within.triton >= 2 * 4 + 4 and "uncompiled" not in capsys.readouterr().err


def test_a_gpu_without_a_working_compiler_trains_uncompiled_and_says_so(gpu_job, monkeypatch, capsys):
    def failing(graph, inputs):
        raise OSError("ptxas was not found")

    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: real(function, fullgraph=True, backend=failing))
    within, _, plan = third_step(settings := gpu_job(compile="auto"))
    assert plan.choices.fast_path and not plan.choices.compile and not any(counts.triton for counts in within)
    assert "Training uncompiled, because the rotary embedding did not compile" in capsys.readouterr().err
    assert plan.predicted == propose(load_inputs(load_settings(None, settings | {"compile": False})), 1).plan.predicted


def test_the_stock_path_calls_the_model_a_few_times_for_16_documents(full_size_job):
    (alone,), _, _ = third_step(full_size_job("qwen2", tiny.SIZES, [180] * 3, fast_path=False, batch_size=1))
    settings = full_size_job("qwen2", tiny.SIZES, LIKE_GSM8K, fast_path=False, overwrite_output_dir=True)
    (within,), _, _ = third_step(settings)
    assert within.launches < 4 * alone.launches and not within.waits


def test_the_check_of_the_fast_path_runs_on_the_device_and_reads_one_number(monkeypatch):
    model_spec = ModelSpec(None, tiny.tiny_config(), CAUSAL_LM)
    reads, real = [], torch.Tensor.__float__
    monkeypatch.setattr(torch.Tensor, "__float__", lambda tensor: reads.append(tensor.device.type) or real(tensor))
    with null_gpu.counting() as counts:
        excess = parity_check.excess_error(model_spec, parity_check.Setup(torch.device("cuda"), torch.float16))
    assert excess == 0 and counts.products > 100 and reads.count("cuda") == 1
