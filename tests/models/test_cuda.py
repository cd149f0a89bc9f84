"""The CUDA path: its shapes and arguments on meta tensors everywhere, and its results where there is a GPU."""

import pytest
import torch
from torch.nn.attention import varlen
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

import onward
from onward.engine.examples import Example
from onward.models.fast import attention
from onward.models.fast.layout import Layout
from onward.models.fast.scorer import FastLanguageModel
from onward.models.mixed_precision import TrainedWeights
from onward.settings.load import load_settings
from onward.train.job import open_job
from support import tiny


def meta_micro_batch(model_type, **changes):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(tiny.tiny_config(model_type, **changes))
    scorer, weights = FastLanguageModel(model, 16), TrainedWeights(model, torch.bfloat16, copy_frozen=True)
    ids = [torch.arange(length).numpy() for length in (9, 20, 4)]
    batch = scorer.collate([Example(row, row - 100 * (row == 0), (len(row),)) for row in ids])
    weights.open_gradients()
    scorer.scaled_cross_entropy(batch.to(torch.device("meta")), None, 1.0)[0].backward()
    return weights


@pytest.mark.parametrize(("window", "expected"), [(None, (-1, 0)), (6, (5, 0))])
def test_varlen_attention_is_called_causally_for_each_document(monkeypatch, window, expected):
    calls, real = [], varlen.varlen_attn

    def spy(*args, enable_gqa=False, **kwargs):
        calls.append((args, kwargs | {"enable_gqa": enable_gqa}))
        return real(*args, enable_gqa=enable_gqa, **kwargs)

    monkeypatch.setattr(varlen, "varlen_attn", spy)
    monkeypatch.setattr(attention, "varlen_is_eligible", lambda query, variant: True)
    weights = meta_micro_batch("mistral", sliding_window=window)
    (query, key, value, query_bounds, key_bounds, *longest), options = calls[0]
    assert len(calls) == 2 and options == {"scale": 8**-0.5, "window_size": expected, "enable_gqa": True}
    assert (query.shape, key.shape, value.shape, query.dtype) == ((33, 4, 8), (33, 2, 8), (33, 2, 8), torch.bfloat16)
    assert query_bounds is key_bounds and (query_bounds.shape, query_bounds.dtype, longest) == (
        (4,),
        torch.int32,
        [20, 20],
    )
    assert Layout((9, 20, 4), (None,) * 3, torch.device("cpu")).query_offsets.tolist() == [0, 9, 29, 33]
    assert all(master.grad.shape == master.shape for master in weights.masters.values())


def test_what_varlen_cannot_do_goes_to_sdpa_for_each_document(monkeypatch):
    shapes, real = [], torch.nn.functional.scaled_dot_product_attention

    def spy(query, key, value, **options):
        shapes.append((tuple(query.shape), options["is_causal"], options["dropout_p"]))
        return real(query, key, value, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    meta_micro_batch("llama", attention_dropout=0.1, num_hidden_layers=1)
    assert shapes == [((2, 2, length, 8), True, 0.1) for length in (16, 24, 8)]


@pytest.mark.parametrize(
    ("model_type", "changes"), [("gemma2", {"head_dim": 8}), ("llama", {"attention_dropout": 0.1})]
)
def test_varlen_attention_refuses_a_soft_cap_or_dropout_rather_than_leave_it_out(monkeypatch, model_type, changes):
    monkeypatch.setattr(attention, "varlen_is_eligible", lambda query, variant: True)
    with pytest.raises(attention.NotImplementedAttention, match="soft cap nor dropout"):
        meta_micro_batch(model_type, **changes)


def test_a_step_reads_from_the_device_only_at_its_end(job, tmp_path, monkeypatch):
    reads = []

    class CountReads(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if operation in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default):
                reads.append(operation)
            return operation(*args, **kwargs or {})

    with open_job(load_settings(None, job | {"output_dir": tmp_path / "run", "max_steps": 1}), 0) as opened:
        for count, micro in enumerate(opened.trainer.loop.micro_batches(), start=1):
            with CountReads():
                opened.trainer.accumulate(micro)
                assert not reads
                if micro.last:
                    opened.trainer.update(micro.step)
                    assert count > 1 and 0 < len(reads) <= 2  # the norm, and whether the losses are finite


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 40])
def test_varlen_attention_equals_the_plain_products_on_a_gpu(window):
    layout, variant = Layout((100, 7, 300), (None,) * 3, torch.device("cuda")), attention.Variant(0.125, window)
    inputs = [torch.randn(407, heads, 64, device="cuda", requires_grad=True) for heads in (8, 2, 2)]
    upstream = torch.randn(407, 8, 64, device="cuda")
    fused = attention.attend_varlen(*(tensor.bfloat16() for tensor in inputs), layout, variant).float()
    plain = attention.attend_groups(*inputs, layout, variant)
    results = [(output, *torch.autograd.grad(output, inputs, upstream)) for output in (fused, plain)]
    assert all((ours - theirs).norm() < 2e-2 * theirs.norm() for ours, theirs in zip(*results, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "extra",
    [{"precision": "fp32"}, {"precision": "fp16"}, {"precision": "auto"}, {"precision": "auto", "compile": True}],
    ids=str,
)
@pytest.mark.parametrize("dropout", [0, 0.1])
def test_a_gpu_run_learns_and_resumes_bit_for_bit(job, tmp_path, extra, dropout):
    settings = (
        job | extra | {"device": "cuda", "model": tiny.write_model(tmp_path / "model", attention_dropout=dropout)}
    )
    onward.train(**settings, output_dir=tmp_path / "a")
    assert [onward.train(**settings, output_dir=tmp_path / "b", stop_at_step=3).status for _ in range(2)] == [
        "stopped",
        "complete",
    ]
    assert tiny.last_state(tmp_path / "a") == tiny.last_state(tmp_path / "b")
    assert tiny.losses(tmp_path / "a")[-1] < tiny.losses(tmp_path / "a")[0]
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.gpu
def test_a_gpu_step_equals_a_cpu_step(job, tmp_path):
    for device in ("cpu", "cuda"):
        onward.train(
            **job | {"model": tiny.write_model(tmp_path / "model"), "max_steps": 2},
            device=device,
            output_dir=tmp_path / device,
        )
    for key in ("loss", "grad_norm"):
        assert tiny.losses(tmp_path / "cuda", key) == pytest.approx(tiny.losses(tmp_path / "cpu", key), rel=1e-4)
