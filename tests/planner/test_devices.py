"""Choices and predictions for devices that are not here."""

import os

import pytest
import torch

from onward.memory import watchdog
from onward.models.patches import Patches
from onward.models.repeated_keys import repeat_shared_keys
from onward.planner import hardware
from onward.planner.batch_shapes import MicroBatchShape
from onward.planner.peak_memory import MemoryEstimator
from onward.planner.search import first_choices
from onward.settings.schema import Settings
from support import tiny

HEADS = tiny.SIZES["num_attention_heads"]
LONG = {"max_position_embeddings": 2048}


def kept_by_a_block(inputs, device, fast_path, length):
    choices = first_choices(inputs.settings, device, "fp32", fast_path, False)
    estimator = MemoryEstimator(inputs, choices, 1)
    kept = estimator.activations(choices, (MicroBatchShape((length,), 1.0),)).kept[-1]
    assert estimator.estimated_because is None
    return kept


def test_on_mps_only_the_stock_path_keeps_the_square_of_scores_and_is_sized_with_it(inputs_for):
    inputs, square = inputs_for("llama", LONG), HEADS * 1024**2 * 4
    assert kept_by_a_block(inputs, "mps", False, 1024) > square
    assert kept_by_a_block(inputs, "mps", True, 1024) < square / 4
    assert kept_by_a_block(inputs, "cuda", False, 1024) < square / 2


def test_mps_is_capped_at_the_budget_and_its_cache_emptied_after_each_update(monkeypatch, tmp_path):
    calls = []
    monkeypatch.delenv("PYTORCH_MPS_HIGH_WATERMARK_RATIO", raising=False)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 1000)
    monkeypatch.setattr(torch.mps, "set_per_process_memory_fraction", calls.append)
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: calls.append("emptied"))
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    with watchdog.guarding("mps", 400, 500, tmp_path):
        optimizer.step()
    optimizer.step()
    assert calls == [0.5, "emptied", 1.7]


@pytest.mark.parametrize(
    ("device", "model_type", "settings", "precision", "reason"),
    [
        ("cuda", "llama", {}, "fp16", "no bf16"),
        ("cuda", "gemma3_text", {}, "fp32", "overflow"),
        ("cuda", "gemma3", {"lora_rank": 8}, "fp32", "overflow"),
        ("cuda", "gemma3_text", {"from_scratch": True}, "fp16", "no bf16"),
        ("cuda", "gemma3_text", {"precision": "fp16"}, "fp16", "overflow"),
        ("mps", "llama", {}, "fp32", "copies"),
        ("mps", "llama", {"lora_rank": 8}, "bf16", "frozen"),
    ],
)
def test_the_precision_on_a_t4_and_on_a_mac(monkeypatch, device, model_type, settings, precision, reason):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    chosen = hardware.choose_precision(Settings(model="m", data="d", **settings), device, model_type)
    assert chosen[0] == precision and reason in chosen[1]


def test_repeated_keys_give_the_gradients_of_shared_ones(inputs_for):
    model, patches, gradients = inputs_for().model_spec.random(), Patches(), []
    tokens = torch.arange(20)[None]
    for _ in range(2):
        with patches.applied(), torch.profiler.profile(record_shapes=True) as profile:
            loss = model(tokens, labels=tokens).loss
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
        repeat_shared_keys(model, patches)
    calls = [event for event in profile.events() if event.name == "aten::scaled_dot_product_attention"]
    assert {event.input_shapes[1][1] for event in calls} == {HEADS}
    torch.testing.assert_close(*gradients)


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    def answer(text, status=0):
        tool = tmp_path / "bin/nvidia-smi"
        tool.parent.mkdir()
        tool.write_text(f"#!/bin/sh\necho '{text}'\nexit {status}\n")
        tool.chmod(0o755)
        monkeypatch.setenv("PATH", str(tool.parent), prepend=os.pathsep)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(hardware, "is_present", lambda device: device == "cpu")
    return answer


def test_a_gpu_whose_driver_is_too_old_is_named(nvidia_smi, cli, job, tmp_path, monkeypatch, no_report):
    def fail():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")

    nvidia_smi("Tesla T4, 535.104.05")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", fail)
    job |= {"max_steps": 1, "warmup_steps": 0, "output_dir": tmp_path / "run"}
    refused, trained = (cli("train", *tiny.flags(**job | {"device": device})) for device in ("cuda", "auto"))
    assert (refused.returncode, trained.returncode) == (2, 0)
    for said in (refused.stderr, trained.stderr):
        assert all(words in said for words in ("Tesla T4", "535.104.05", "too old", "Install a build"))


@pytest.mark.parametrize(
    ("answer", "variables", "reason"),
    [
        (("Failed to initialize NVML: Driver/library version mismatch", 18), {}, "version mismatch"),
        (("No devices were found", 6), {}, "no GPU was found"),
        (("Tesla T4, 535.104.05", 0), {"CUDA_VISIBLE_DEVICES": ""}, "no GPU was found"),
    ],
)
def test_only_a_gpu_that_could_be_had_is_named(nvidia_smi, monkeypatch, answer, variables, reason):
    nvidia_smi(*answer)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert reason in hardware.choose_device(Settings(model="m", data="d"))[1]
