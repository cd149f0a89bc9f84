"""What loading does to a pretrained model."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from onward.models.fast.scorer import FastLanguageModel
from onward.models.files import find_files
from onward.models.kinds import CAUSAL_LM, CLASSIFIER
from onward.models.loading import ModelSpec, load_config
from onward.models.sharded_load import StreamedModel

SIZES = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def spec_of(folder, kind=CAUSAL_LM, **options):
    files = find_files("model", str(folder))
    return ModelSpec(files, load_config(files, kind, trust_remote_code=False), kind, **options)


def test_a_pretrained_models_norms_stay_onwards_in_both_modes(tiny_model):
    model, _ = spec_of(tiny_model).pretrained(torch.float32)
    scorer = FastLanguageModel(model, loss_chunk_tokens=8)
    norms = [module for module in model.modules() if type(module).__name__.endswith("RMSNorm")]
    for switch in (model.train, model.eval, model.train):
        switch()
        with scorer.patches.applied():
            assert {norm.forward.func.__module__ for norm in norms} == {"onward.models.fast.kernels"}


@pytest.mark.parametrize(
    ("kind", "head"),
    [("llama", ["score.weight"]), ("roberta", ["classifier.out_proj.bias", "classifier.out_proj.weight"])],
)
def test_a_new_head_starts_at_random_whether_loaded_or_streamed(kind, head, tmp_path):
    trained = AutoModelForSequenceClassification.from_config(AutoConfig.for_model(kind, **SIZES, num_labels=3))
    for parameter in trained.parameters():
        parameter.data.uniform_(1, 2)
    trained.save_pretrained(tmp_path)
    assert spec_of(tmp_path, CLASSIFIER).pretrained(torch.float32)[1] == []

    model_spec = spec_of(tmp_path, CLASSIFIER, new_head=True)
    torch.manual_seed(0)
    loaded, new = model_spec.pretrained(torch.float32)
    torch.manual_seed(0)
    streamed = StreamedModel(model_spec, torch.float32, lambda rows: slice(0, rows))
    streamed.fill(streamed.model.parameters())

    assert new == streamed.new_weights == head
    torch.testing.assert_close(streamed.model.state_dict(), loaded.state_dict(), rtol=0, atol=0)
    for name, weight in loaded.named_parameters():
        assert weight.abs().max() < 0.5 if name in head else torch.equal(weight, trained.get_parameter(name))
