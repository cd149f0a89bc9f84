"""The plan against what torch's own allocator reserves. `pytest -s` prints the figures of docs/gpu.md."""

import time

import numpy as np
import pytest
import torch

from onward.planner.plan import propose
from onward.recipe.inputs import load_inputs
from onward.settings.load import load_settings
from onward.settings.units import format_size
from onward.train.job import open_job
from support import null_gpu

pytestmark = pytest.mark.null_gpu

GIB = 2**30
STEPS = 6
CARDS = {(9, 0): "h100", (8, 6): "24gb", (7, 5): "t4"}


def model(model_type, width, intermediate, blocks, heads, key_heads, vocabulary, *, tied, **others):
    config = {
        "hidden_size": width,
        "intermediate_size": intermediate,
        "num_hidden_layers": blocks,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 131072,
    }
    return model_type, config | others


MODELS = {
    "qwen-0.5b": model("qwen2", 896, 4864, 24, 14, 2, 151936, tied=True),
    "gemma3-1b": model("gemma3_text", 1152, 6912, 26, 4, 1, 262144, tied=True, head_dim=256, sliding_window=512),
    "llama-3b": model("llama", 3072, 8192, 28, 24, 8, 128256, tied=True),
    "llama-8b": model("llama", 4096, 14336, 32, 32, 8, 128256, tied=False),
}
LORA = {"lora_rank": 16}


def lengths_around(median, spread):
    lengths = median * np.exp(spread * np.random.default_rng(0).standard_normal(16 * STEPS))
    return np.clip(lengths, 16, 2048).astype(int).tolist()


LENGTHS = {"short": lengths_around(180, 0.35), "chats": lengths_around(600, 0.7)}


def train(settings):
    """Gives the plan, the reserved peak, and the last micro-batch's counts. It ends before a save of gigabytes."""
    allocated = reserved = 0
    with open_job(load_settings(None, settings), time.monotonic()) as job:
        trainer = job.trainer
        for micro in trainer.loop.micro_batches(trainer.check_health, trainer.forget_step):
            with null_gpu.counting() as counts:
                trainer.accumulate(micro)
            if micro.last:
                trainer.update(micro.step)
                allocated = max(allocated, torch.cuda.max_memory_allocated())
                reserved = max(reserved, torch.cuda.max_memory_reserved())
                if micro.step == settings["max_steps"]:
                    break
    choices = job.plan.choices
    print(
        f"\n{choices.precision}, {choices.micro_batch_tokens} tokens, {choices.recomputed_blocks} blocks recomputed: "
        f"predicted {job.plan.peak / GIB:.2f}, allocated {allocated / GIB:.2f}, reserved {reserved / GIB:.2f} GiB"
    )
    return job.plan, reserved, counts


@pytest.fixture
def on_card():
    def require(card):
        if CARDS.get(torch.cuda.get_device_capability()) != card:
            pytest.skip(f"run `make test-cuda-path CARD={card}`")
        torch.cuda.reset_accumulated_memory_stats()

    return require


@pytest.mark.parametrize(
    ("card", "name", "data", "settings"),
    [
        ("h100", "qwen-0.5b", "short", {}),
        ("h100", "llama-8b", "chats", LORA),
        ("24gb", "llama-3b", "chats", LORA),
        ("24gb", "llama-8b", "chats", LORA),
        ("t4", "qwen-0.5b", "short", {}),
        ("t4", "gemma3-1b", "chats", LORA),
    ],
    ids=str,
)
def test_the_prediction_covers_the_reserved_memory(on_card, full_size_job, card, name, data, settings):
    on_card(card)
    plan, reserved, _ = train(full_size_job(*MODELS[name], LENGTHS[data], max_steps=STEPS, **settings))
    assert reserved <= plan.peak <= 1.1 * reserved
    assert torch.cuda.memory_stats()["num_alloc_retries"] == 0


@pytest.mark.parametrize("card", ["t4", "24gb"])
def test_the_stock_paths_prediction_covers_the_reserved_memory(on_card, full_size_job, card):
    on_card(card)
    job = full_size_job(*MODELS["qwen-0.5b"], LENGTHS["chats"], **LORA, max_steps=STEPS, fast_path=False)
    plan, reserved, _ = train(job)
    assert reserved <= plan.peak <= 1.2 * reserved


def test_a_long_example_runs_in_its_least_budget_by_offloading_and_tiling(full_size_job):
    job = full_size_job(*MODELS["qwen-0.5b"], [32768] * 2, **LORA, max_steps=2, batch_size=1, warmup_steps=0)
    least = propose(load_inputs(load_settings(None, job | {"memory_budget": "1GiB"})), 1).least
    plan, reserved, counts = train(job | {"memory_budget": format_size(least)})
    assert plan.choices.offload_activations and plan.choices.tiled_mlp
    assert 0.8 * plan.peak < reserved <= plan.budget
    assert not counts.waits


def test_an_offloaded_and_tiled_job_lives_its_whole_life(gpu_job, whole_life):
    plan = whole_life(gpu_job(offload_activations=True, tiled_mlp=True))
    assert plan["rounding"]["recomputed_blocks"] == 2 and "host memory" in plan["reasons"]["offload_activations"]


def test_the_stock_path_keeps_no_square_of_scores_without_flash_attention(gpu_job):
    tokens, rows = 1024, [{"input_ids": [5] * 1024, "labels": [5] * 1024}]
    config = {"num_attention_heads": 32, "head_dim": 8}
    job = gpu_job(config=config, rows=rows, fast_path=False, precision="fp32", batch_size=1, eval_fraction=0)
    _, reserved, _ = train(job)
    assert reserved < 32 * tokens**2 * 4 * 2
