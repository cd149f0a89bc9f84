"""Results on a GPU, at the widths and micro-batch sizes of real models, where other kernels run than on tiny ones.

Tensors are compared on the device, and only the excess over the tolerance is read, so the null GPU rehearses these too.
"""

import gc
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import onward
from onward.data.tokenizer import byte_tokenizer
from onward.models.fast import attention
from onward.models.fast.layout import Layout
from onward.optim.blockwise import AdamW8bit
from onward.settings.load import load_settings
from onward.train.job import open_job
from support import null_gpu, tiny

pytestmark = pytest.mark.gpu

VOCABULARY = 16384
LENGTHS = (1100, 700, 530, 300, 181, 97, 40, 7)  # 2,955 tokens, and the longest pass Gemma's window


def shape(model_type, width, gate_width, heads, key_heads, **others):
    sizes = {"hidden_size": width, "intermediate_size": gate_width, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    return model_type, sizes | {"num_attention_heads": heads, "num_key_value_heads": key_heads} | others


MODELS = {
    "llama 1b": shape("llama", 2048, 8192, 32, 8, tie_word_embeddings=True),
    "qwen2.5 0.5b": shape("qwen2", 896, 4864, 14, 2, tie_word_embeddings=True),
    "qwen3 0.6b": shape("qwen3", 1024, 3072, 16, 8, head_dim=128),
    "gemma 2 2b": shape("gemma2", 2304, 9216, 8, 4, head_dim=256, sliding_window=512),
    "gemma 3 1b": shape(
        "gemma3_text", 1152, 6912, 4, 1, sliding_window=512, layer_types=["sliding_attention", "full_attention"]
    ),
}


@pytest.fixture
def wide_job(tmp_path, no_report):
    """Makes the settings of a job whose every step has an example of each length."""

    def make(model, config=None, **settings):
        model_type, sizes = MODELS[model]
        torch.manual_seed(0)
        with torch.device("cuda"):
            random = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | (config or {})))
        random.bfloat16().save_pretrained(tmp_path / "model")
        data = tiny.write_rows(tmp_path / "rows.jsonl", rows())
        common = {"device": "cuda", "batch_size": len(LENGTHS), "max_steps": 4, "output_dir": tmp_path / "run"}
        return {"model": tmp_path / "model", "data": data} | common | settings

    yield make
    shutil.rmtree(tmp_path)  # gigabytes, which pytest would keep
    gc.collect()
    torch.cuda.empty_cache()


def rows(seed=0):
    generator = np.random.default_rng(seed)
    documents = [generator.integers(5, VOCABULARY, length).tolist() for length in LENGTHS]
    return [{"input_ids": ids, "labels": [-100] * (len(ids) // 3) + ids[len(ids) // 3 :]} for ids in documents]


def excess(error, tolerance):
    return float((error - tolerance).clamp(min=0).nan_to_num(nan=torch.inf))


def stock_gradients(folder, dtype, adapters):
    """Of stock transformers and peft, one example at a time. `adapters` are the values of LoRA's matrices."""
    from peft import LoraConfig, get_peft_model

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager").cuda()
    if adapters:
        model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
        assert not model.load_state_dict(adapters, strict=False).unexpected_keys
    targets = sum(label != -100 for row in rows() for label in row["labels"])
    sums = {name: torch.zeros_like(p, dtype=torch.float32) for name, p in model.named_parameters() if p.requires_grad}
    scale = 1024 if dtype == torch.float16 else 1  # or small gradients would underflow
    for row in rows():
        batch = {key: torch.tensor([value], device="cuda") for key, value in row.items()}
        (scale * model(**batch, num_items_in_batch=targets, use_cache=False).loss).backward()
        for name, total in sums.items():
            total += model.get_parameter(name).grad.float() / scale
        model.zero_grad()
    return sums


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        *((model, {}) for model in MODELS),
        ("llama 1b", {"lora_rank": 16, "lora_trainable_tokens": "none"}),
        ("qwen2.5 0.5b", {"precision": "fp16"}),
        ("qwen2.5 0.5b", {"precision": "fp32"}),
        ("qwen2.5 0.5b", {"fast_path": False}),
        ("qwen2.5 0.5b", {"activation_checkpointing": "full", "micro_batch_tokens": 1200}),
    ],
    ids=str,
)
def test_a_steps_gradient_is_that_of_stock_transformers(wide_job, model, settings):
    """In 16 bits, within twice the error that stock transformers makes there itself."""
    job, adapters = wide_job(model, **settings), {}
    with open_job(load_settings(None, job), 0, shows_progress=False) as opened:
        trainer, weights, choices = opened.trainer, opened.train_state.weights, opened.plan.choices
        assert choices.fast_path == settings.get("fast_path", True), opened.plan.reasons["fast_path"]
        if "lora_rank" in settings:  # B starts at zero, which would leave A without a gradient
            adapters = {name: master.data.normal_(std=0.01).clone() for name, master in weights.masters.items()}
            weights.refresh()
        trainer.scaler.fp16_scale = 1024.0
        for micro in trainer.loop.micro_batches():
            trainer.accumulate(micro)
            if micro.last:
                trainer.method.reduce(micro.step)
                ours = {name: master.grad / trainer.scaler.scale for name, master in weights.masters.items()}
                break
    exact, rounded = (stock_gradients(job["model"], dtype, adapters) for dtype in (torch.float32, choices.dtype))
    assert ours.keys() == exact.keys()

    def distance(gradients):
        return torch.stack([(gradients[name] - exact[name]).norm() for name in exact]).norm()

    size = torch.stack([gradient.norm() for gradient in exact.values()]).norm()
    tolerance = 1e-4 * size + 2 * distance(rounded)
    assert excess(distance(ours), tolerance) == 0, f"{distance(ours) / size:.1e} against {tolerance / size:.1e}"


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"precision": "fp16"},
        {"config": {"attention_dropout": 0.1}},
        {"fast_path": False},
        {"lora_rank": 16, "lora_dropout": 0.1},
        {"lora_rank": 16, "load_in_4bit": True},
        {"optimizer": "adamw_8bit", "precision": "pure_bf16"},
    ],
    ids=str,
)
def test_a_run_learns_and_resumes_bit_for_bit(wide_job, tmp_path, settings):
    if settings.get("load_in_4bit"):
        pytest.importorskip("bitsandbytes")
    held_out = tiny.write_rows(tmp_path / "held_out.jsonl", rows(seed=1))
    job = wide_job("qwen2.5 0.5b", **settings, eval_data=held_out, learning_rate=3e-4, warmup_steps=0, max_steps=6)
    job |= {"eval_steps": 6, "save_total_limit": 1}
    whole = onward.train(**job | {"output_dir": tmp_path / "whole"}).output_dir
    assert [onward.train(**job, stop_at_step=3).status for _ in range(2)] == ["stopped", "complete"]
    assert tiny.last_state(whole) == tiny.last_state(job["output_dir"])
    assert tiny.history(whole) == tiny.history(job["output_dir"])
    assert tiny.losses(whole)[-1] < tiny.losses(whole)[0] or null_gpu.is_loaded()
    assert not torch.are_deterministic_algorithms_enabled()


def by_place(completions, **_):
    return [place % 2 + len(text) / 100 for place, text in enumerate(completions)]


@pytest.mark.parametrize(
    "settings",
    [{"task": "dpo"}, {"task": "grpo", "reward_funcs": by_place, "num_generations": 4, "max_completion_length": 8}],
    ids=lambda settings: settings["task"],
)
def test_the_other_tasks_resume_bit_for_bit(wide_job, tmp_path, settings):
    """Both share their prompts, so attention takes its route for forests."""
    job = wide_job("qwen2.5 0.5b", {"vocab_size": 320}, **settings, learning_rate=1e-4, save_total_limit=1)
    byte_tokenizer().save_pretrained(job["model"])
    replies = {"chosen": " yes" * 10, "rejected": " no" * 10} if settings["task"] == "dpo" else {}
    tiny.write_rows(job["data"], [{"prompt": row["prompt"] * 20} | replies for row in tiny.sum_rows(16)])
    whole = onward.train(**job | {"output_dir": tmp_path / "whole"}).output_dir
    assert [onward.train(**job, stop_at_step=2).status for _ in range(2)] == ["stopped", "complete"]
    assert tiny.last_state(whole) == tiny.last_state(job["output_dir"])
    assert tiny.history(whole) == tiny.history(job["output_dir"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_compiled_8_bit_update_follows_torchs_adamw(dtype, capsys):
    """No check admits this kernel to a job. The step is large, so that rounding to bf16 is a small part of it."""
    if dtype == torch.bfloat16 and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the compiler needs compute capability 8.0 for bf16")
    torch.manual_seed(0)
    start = (0.02 * torch.randn(4864, 896, device="cuda")).to(dtype)
    lean, exact = torch.nn.Parameter(start.clone()), torch.nn.Parameter(start.float().clone())
    options = {"lr": 1e-2, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
    optimizers = AdamW8bit([lean], options, {lean: "weight"}, 0, compiled=True), torch.optim.AdamW([exact], **options)
    for _ in range(5):
        lean.grad = torch.randn_like(lean)
        exact.grad = lean.grad.float()
        for optimizer in optimizers:
            optimizer.step()
    assert excess((lean - exact).norm().detach(), 0.05 * (exact - start).norm().detach()) == 0
    assert "uncompiled" not in capsys.readouterr().err


@pytest.mark.parametrize("window", [None, 40])
def test_varlen_attention_equals_the_plain_products(window):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("flash attention needs compute capability 8.0")
    layout, variant = Layout((100, 7, 300), (None,) * 3, torch.device("cuda")), attention.Variant(0.125, window)
    inputs = [torch.randn(407, heads, 64, device="cuda", requires_grad=True) for heads in (8, 2, 2)]
    upstream = torch.randn(407, 8, 64, device="cuda")
    fused = attention.attend_varlen(*(tensor.bfloat16() for tensor in inputs), layout, variant).float()
    plain = attention.attend_groups(*inputs, layout, variant)
    results = [(output, *torch.autograd.grad(output, inputs, upstream)) for output in (fused, plain)]
    for ours, theirs in zip(*results, strict=True):
        assert excess((ours - theirs).norm().detach(), 2e-2 * theirs.norm().detach()) == 0
