"""The private names of torch and transformers still exist, and still mean what onward takes them to mean."""

import pkgutil

import pytest
import safetensors
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

from onward import compat
from support import tiny


@pytest.mark.parametrize("name", compat.NAMES)
def test_each_name_is_found(name):
    if name == "onednn_linear" and not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    assert getattr(compat, name) is not None


def test_the_operators_have_these_names():
    names = [compat.GROUPED_PRODUCT, compat.CPU_FLASH_ATTENTION, compat.CPU_FLASH_ATTENTION_BACKWARD]
    for name in names + [compat.ONEDNN_LINEAR] * torch.backends.mkldnn.is_available():
        assert compat.name_of(pkgutil.resolve_name(f"torch:ops.{name}.default")) == name


def test_a_dispatch_mode_sees_each_operator():
    seen, ones = [], torch.ones(2)

    def note(operator, types, args, kwargs):
        seen.append(compat.name_of(operator))
        return operator(*args, **kwargs)

    with compat.dispatch_mode(note):
        doubled = ones + ones
    assert seen == ["aten.add"] and doubled.tolist() == [2, 2]


def test_what_is_asked_of_tensors():
    number, weight = compat.next_node_number(), torch.ones(2, requires_grad=True)
    assert compat.number_of((2 * weight).grad_fn) == number
    assert [part.tolist() for part in compat.sparse_parts(torch.tensor([0, 3]).to_sparse())] == [[[1]], [3]]
    assert not compat.is_zero_tensor(weight) and not compat.wraps_other_tensors(torch.Tensor)
    assert compat.wraps_other_tensors(pkgutil.resolve_name("torch.distributed.tensor:DTensor"))


def test_what_is_asked_of_modules_and_loaders():
    norm = torch.nn.BatchNorm1d(2, track_running_stats=False)
    assert compat.buffer_slots(norm)["running_mean"] is None
    before = compat.version_of(norm.weight)
    assert compat.version_of(torch.nn.init.zeros_(norm.weight)) > before
    iterator = iter(torch.utils.data.DataLoader([1, 2], num_workers=1))
    compat.shut_down_workers(iterator)
    assert not any(worker.is_alive() for worker in iterator._workers)


def test_a_fused_optimizer_divides_the_gradients():
    weight = torch.zeros(2, requires_grad=True)
    weight.grad, optimizer = torch.ones(2), torch.optim.AdamW([weight], betas=(0.0, 0.0), fused=True)
    compat.divide_gradients_within_step(optimizer, torch.tensor(4.0))
    optimizer.step()
    assert optimizer.state[weight]["exp_avg"].tolist() == [0.25, 0.25]


def test_what_is_asked_of_models(tiny_model):
    opened = []
    with compat.opening_safetensors_with(lambda path, **kw: opened.append(path) or safetensors.safe_open(path, **kw)):
        model = AutoModelForCausalLM.from_pretrained(tiny_model, attn_implementation="eager")
    assert opened and transformers.modeling_utils.safe_open is safetensors.safe_open
    assert compat.attention_name(model.config) == vars(model.config)[compat.ATTENTION_ATTRIBUTE] == "eager"
    assert compat.has_model_for(AutoModelForCausalLM, model.config)
    assert not compat.has_model_for(AutoModelForMaskedLM, model.config)
    assert compat.optional_weight_patterns(model) == []
    assert compat.fp32_patterns(transformers.T5PreTrainedModel, in_fp16=True) == ["wo"]
    assert compat.fp32_patterns(transformers.T5PreTrainedModel, in_fp16=False) == []


def test_rows_are_taken_as_unpacked_only_for_a_while(tiny_model):
    model, ids = AutoModelForCausalLM.from_pretrained(tiny_model), torch.tensor([[5, 6, 7, 8]])
    packed = {"input_ids": ids, "position_ids": torch.tensor([[0, 1, 0, 1]]), "use_cache": False}
    with compat.taking_rows_as_unpacked():
        plain, whole = model(ids, use_cache=False).logits, model(**packed).logits
    assert torch.equal(plain, model(ids, use_cache=False).logits) and not torch.allclose(whole, model(**packed).logits)


def test_a_renamed_tracing_class_costs_a_job_only_its_exact_plan(cli, job, tmp_path, monkeypatch):
    monkeypatch.setitem(compat.NAMES, "FakeTensorMode", "torch._subclasses.renamed:FakeTensorMode")
    monkeypatch.delitem(vars(compat), "FakeTensorMode", raising=False)
    done = cli("train", *tiny.flags(**job | {"max_steps": 1}, output_dir=tmp_path / "run"))
    assert done.returncode == 0 and "cautious estimate" in done.stderr
