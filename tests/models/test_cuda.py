"""The CUDA path's shapes and arguments, on meta tensors. tests/gpu has its results."""

import functools
import inspect

import pytest
import torch
from torch.nn.attention import varlen
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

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


@pytest.mark.parametrize("has_gqa", [True, False], ids=["torch 2.12 and later", "torch 2.11"])
@pytest.mark.parametrize(("window", "expected"), [(None, (-1, 0)), (6, (5, 0))])
def test_varlen_attention_is_called_causally_for_each_document(monkeypatch, window, expected, has_gqa):
    calls, real = [], varlen.varlen_attn
    if has_gqa and "enable_gqa" not in inspect.signature(real).parameters:
        pytest.skip("this torch's varlen_attn has no enable_gqa")

    def spy(*args, **kwargs):
        calls.append((args, kwargs))
        return real(*args, **kwargs)

    monkeypatch.setattr(varlen, "varlen_attn", functools.wraps(real)(spy) if has_gqa else spy)
    monkeypatch.setattr(attention, "varlen_is_eligible", lambda query, variant: True)
    weights = meta_micro_batch("mistral", sliding_window=window)
    (query, key, value, query_bounds, key_bounds, *longest), options = calls[0]
    assert len(calls) == 2 and options.pop("enable_gqa", False) == has_gqa
    assert options == {"scale": 8**-0.5, "window_size": expected}
    assert (query.shape, query.dtype) == ((33, 4, 8), torch.bfloat16)
    assert key.shape == value.shape == (33, 2 if has_gqa else 4, 8)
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
