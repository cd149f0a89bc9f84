"""What the forward-only methods hold and compute, against a plain forward pass."""

import pytest
import torch

from onward.memory.flops import FlopCounter
from onward.memory.tracer import MemoryTracer


def step(train_state, batch):
    train_state.method.accumulate(batch, 1 / batch.target_count, 1)
    train_state.method.reduce(1)
    train_state.method.apply(train_state.optimizers, 1e-3, 1.0, 1)
    train_state.method.clear()


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_zo_with_sgd_holds_little_more_than_inference(train_state_and_batch, lora_rank):
    train_state, batch = train_state_and_batch(
        config={"num_hidden_layers": 6}, gradient_method="zo", optimizer="sgd", directions=2, lora_rank=lora_rank
    )
    with torch.no_grad(), MemoryTracer() as inference:
        train_state.objective(batch, 1.0)
    with MemoryTracer() as training:
        step(train_state, batch)
    largest = max(weight.nbytes for weight in train_state.weights.masters.values())
    assert training.peak_bytes - inference.peak_bytes <= largest + 1024


def test_fmad_multiplies_no_frozen_weight_s_missing_tangent(train_state_and_batch):
    train_state, batch = train_state_and_batch(config={"hidden_size": 128}, gradient_method="fmad", lora_rank=1)
    with torch.no_grad(), FlopCounter() as forward:
        train_state.objective(batch, 1.0)
    with FlopCounter() as training:
        step(train_state, batch)
    assert 1.8 < training.total / forward.total < 2.2


@pytest.mark.parametrize("name", ["fmad", "zo"])
@torch.no_grad()
def test_measuring_leaves_the_derivative_as_it_is(train_state_and_batch, name):
    train_state, batch = train_state_and_batch(gradient_method=name, lora_rank=2)
    plain = train_state.method.differentiate(batch, 1, 0)
    with FlopCounter(), MemoryTracer():
        assert train_state.method.differentiate(batch, 1, 0) == plain
