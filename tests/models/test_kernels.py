"""The fast path's kernels are the ones that run, and give what transformers and peft give."""

import collections
import copy

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM

from onward.engine.examples import Example
from onward.models import gradient_batches, mixed_precision
from onward.models.fast import architectures, compiled, head, kernels, scorer
from onward.models.fast.lora_product import add_adapters_into_products
from onward.models.patches import Patches
from support import tiny


def batch_of(fast, lengths=(9, 14)):
    rows = [np.arange(1, length + 1) for length in lengths]
    return fast.collate([Example(row, np.where(row == 1, -100, row), (len(row),)) for row in rows])


@pytest.mark.parametrize(
    "model_type", ["llama", "qwen3", "gemma2", "gemma3_text", "phi3", "gpt_neox", "olmo2", "cohere"]
)
def test_every_block_goes_through_the_kernels(monkeypatch, model_type):
    """The gradient is right without them too, so no other test notices a kernel that has lost its place."""
    calls = collections.Counter()

    def counting(function):
        return lambda *arguments: calls.update([function.__name__]) or function(*arguments)

    spies = kernels.Kernels(*map(counting, (kernels.normalise, kernels.gated, kernels.rotate)))
    monkeypatch.setattr(scorer, "written_kernels", lambda: spies)
    fast = scorer.FastLanguageModel(AutoModelForCausalLM.from_config(tiny.tiny_config(model_type)), 16)
    fast.hidden(batch_of(fast))
    assert calls["rotate"] == 2
    if model_type != "gpt_neox":  # which has torch's own norm, and no gate
        assert calls["gated"] == 2 and calls["normalise"] >= 3


def adapted_layers(bias=True, **options):
    torch.manual_seed(0)
    layers = nn.ModuleDict({name: nn.Linear(12, 20, bias=bias) for name in "qk"})
    get_peft_model(layers, LoraConfig(r=3, lora_alpha=7, target_modules=["q", "k"], init_lora_weights=False, **options))
    patches = Patches()
    add_adapters_into_products(layers, patches)
    return layers.train(), patches


def outputs_and_gradients(layers, inputs):
    torch.manual_seed(1)
    outputs = layers["q"](inputs) * layers["k"](inputs)
    sources = [tensor for tensor in (inputs, *layers.parameters()) if tensor.requires_grad]
    return outputs, *torch.autograd.grad(outputs.square().sum(), sources)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("case", ["plain", "no bias", "first layer", "trained bias", "rslora", "dora"])
def test_lora_in_the_base_product_gives_what_peft_gives(case, dropout):
    options = {"use_rslora": case == "rslora", "use_dora": case == "dora", "lora_dropout": dropout}
    layers, patches = adapted_layers(bias=case != "no bias", **options)
    if case == "trained bias":  # the base is then called as it is, as a 4-bit one is
        layers["q"].base_layer.bias.requires_grad_(True)
    inputs = torch.randn(1, 5, 12, requires_grad=case != "first layer")
    with patches.applied():
        ours = outputs_and_gradients(layers, inputs)
    torch.testing.assert_close(ours, outputs_and_gradients(layers, inputs), rtol=1e-4, atol=1e-4)


def test_an_adapter_that_is_switched_off_adds_nothing():
    (layers, patches), inputs = adapted_layers(), torch.randn(1, 5, 12)
    layers["q"].enable_adapters(False)
    with patches.applied():
        assert torch.equal(layers["q"](inputs), layers["q"].base_layer(inputs))


def test_lora_layers_with_one_input_save_it_once_even_with_dropout():
    (layers, patches), inputs = adapted_layers(lora_dropout=0.1), torch.randn(1, 50, 12, requires_grad=True)
    saved = []
    with patches.applied(), torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layers["q"](inputs), layers["k"](inputs)
    wide = [tensor for tensor in saved if tensor.is_floating_point() and tensor.numel() >= inputs.numel()]
    assert {tensor.data_ptr() for tensor in wide} == {inputs.data_ptr()}


def test_batched_gradient_sums_have_the_bits_of_single_ones(monkeypatch):
    def sums(model):
        fast = scorer.FastLanguageModel(model, 16)
        weights = mixed_precision.TrainedWeights(model, torch.bfloat16, copy_frozen=True)
        weights.open_gradients()
        for lengths in ((9, 14), (20,)):
            fast.scaled_cross_entropy(batch_of(fast, lengths), None, 1.0)[0].backward()
        return {name: master.grad for name, master in weights.masters.items()}

    model = AutoModelForCausalLM.from_config(tiny.tiny_config("qwen2"))
    single = sums(copy.deepcopy(model))
    monkeypatch.setattr(mixed_precision, "is_batched", lambda total: True)
    monkeypatch.setattr(gradient_batches, "_BATCH_ELEMENTS", 5000)
    torch.testing.assert_close(sums(model), single, rtol=0, atol=0)


@pytest.mark.parametrize("transform", [architectures.LogitTransform(), architectures.LogitTransform(0.5, 1.5)])
def test_the_softmax_that_a_gpu_compiles_equals_the_plain_one(transform):
    logits, targets = torch.randn(5, 11), torch.tensor([[-4], [0], [6], [10], [11]])
    expected = head.softmax_of_block(logits, targets, transform)
    torch.testing.assert_close(head.fusible_softmax_of_block(logits, targets, transform), expected)


def gate_region(causes):
    return compiled.Region("gate", kernels.gated, (None, 1, 1), lambda *arguments: "fallback", causes.append)


def test_a_kernel_that_does_not_compile_falls_back_and_says_so_once(monkeypatch):
    def failing(graph, inputs):
        raise OSError("no room for the cache")

    real, causes = torch.compile, []
    monkeypatch.setattr(torch, "compile", lambda function, **options: real(function, fullgraph=True, backend=failing))
    region = gate_region(causes)
    assert [region(nn.SiLU(), *torch.ones(2, 1, tokens, 4)) for tokens in (3, 5)] == ["fallback"] * 2
    assert len(causes) == 1 and "the gate did not compile" in causes[0]


def test_a_kernel_serves_slices_of_any_length_and_says_what_it_turns_away(monkeypatch):
    real, causes = torch.compile, []
    monkeypatch.setattr(torch, "compile", lambda function, **options: real(function, fullgraph=True, backend="eager"))
    region = gate_region(causes)
    for tokens in (2, 7, 3000):
        gate, up = torch.randn(1, tokens, 8).chunk(2, dim=-1)
        assert torch.equal(region(nn.ELU(), gate, up), nn.functional.elu(gate) * up)
    assert not causes
    assert region(nn.ELU(alpha=2), gate, up) == "fallback"
    assert causes == ["the compiled gate does not serve some inputs"]
