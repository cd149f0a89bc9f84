"""On the stock path documents share a call, and get the scores that each gets alone."""

import copy

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from onward.engine.examples import Example
from onward.models import padding
from onward.models.collate import pack
from onward.models.stock import StockLanguageModel
from support import tiny

LENGTHS = (30, 9, 28, 10, 29)
DYNAMIC = {"max_position_embeddings": 16, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e2}}


def examples_of(lengths):
    rows = [np.random.default_rng(length).integers(1, 250, length) for length in lengths]
    return [Example(row, np.where(np.arange(len(row)) < len(row) // 3, -100, row), (len(row),)) for row in rows]


def alone(model, example):
    logits = copy.deepcopy(model)(torch.tensor(example.input_ids)[None], use_cache=False).logits[0, :-1]
    labels = torch.tensor(example.labels[1:])
    return -torch.nn.functional.cross_entropy(logits, labels, reduction="none")[labels != -100]


@pytest.mark.parametrize(
    ("model_type", "changes", "shapes"),
    [
        ("mixtral", {"num_local_experts": 4}, [(2, 10), (3, 30)]),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, [(2, 10), (3, 30)]),
        ("mamba", {"state_size": 4}, [(2, 10), (3, 30)]),
        ("llama", DYNAMIC, [(2, 10), (1, 28), (1, 29), (1, 30)]),
        ("mixtral", {"output_router_logits": True}, [(1, length) for length in sorted(LENGTHS)]),
        ("gemma3_text", {"use_bidirectional_attention": True}, [(1, length) for length in sorted(LENGTHS)]),
    ],
    ids=["experts", "convolution", "recurrence", "dynamic rotary", "router loss", "not causal"],
)
def test_documents_share_a_call_only_where_that_changes_no_score(model_type, changes, shapes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny.tiny_config(model_type, initializer_range=0.2, **changes)).eval()
    examples, calls = examples_of(LENGTHS), []
    expected = torch.cat([alone(model, example) for example in examples])
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: calls.append(inputs[0].shape))
    scores = StockLanguageModel(model).score(pack(examples))
    assert calls == shapes
    torch.testing.assert_close(scores.logprobs, expected, rtol=1e-4, atol=1e-4)


def test_the_output_layer_sees_only_the_positions_that_predict_a_target():
    model, batch, rows = AutoModelForCausalLM.from_config(tiny.tiny_config()), pack(examples_of(LENGTHS)), []
    model.lm_head.register_forward_hook(lambda _, inputs, logits: rows.append(logits.shape[:-1].numel()))
    StockLanguageModel(model).score(batch)
    assert sum(rows) == batch.target_count
    assert model(batch.input_ids[None]).logits.shape[1] == batch.tokens


@pytest.mark.parametrize("share", [0.1, 1 / 3])
def test_the_padding_stays_within_the_share_that_the_planner_allows_for(share):
    lengths = np.random.default_rng(0).lognormal(5, 1, 200).astype(int) + 2
    groups = padding.like_lengths(lengths.tolist(), share)
    assert sorted(place for group in groups for place in group) == list(range(200)) and len(groups) < 30
    assert all(lengths[group].max() * len(group) <= (1 + share) * lengths[group].sum() for group in groups)


def test_the_parts_of_a_sharded_step_hold_every_forest_once():
    ids = np.arange(1, 13)
    forests = [
        Example(ids + shift, np.where(ids == 1, -100, ids), (4, 3, 5), (None, 0, 0), extras={"shift": shift})
        for shift in (0, 50)
    ]
    scorer = StockLanguageModel(AutoModelForCausalLM.from_config(tiny.tiny_config()))
    short, long = scorer.parts(pack([forests[0], *examples_of([30]), forests[1]]), by_document=False)
    for part, expected in ((short, pack(forests)), (long, pack(examples_of([30])))):
        for name, value in vars(expected).items():
            assert np.array_equal(getattr(part, name), value), name
