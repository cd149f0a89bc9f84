"""What the forward-only methods hold and compute, against a plain forward pass."""

import pytest
import torch

from onward.memory.flops import FlopCounter
from onward.memory.tracer import MemoryTracer


def step(learner, batch):
    learner.method.accumulate(batch, 1 / batch.target_count, 1)
    learner.method.reduce(1)
    learner.method.apply(learner.optimizers, 1e-3, 1.0, 1)
    learner.method.clear()


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_zo_with_sgd_holds_little_more_than_inference(learner_and_batch, lora_rank):
    learner, batch = learner_and_batch(
        config={"num_hidden_layers": 6}, gradient_method="zo", optimizer="sgd", directions=2, lora_rank=lora_rank
    )
    with torch.no_grad(), MemoryTracer() as inference:
        learner.objective(batch, 1.0)
    with MemoryTracer() as training:
        step(learner, batch)
    largest = max(weight.nbytes for weight in learner.weights.masters.values())
    assert training.peak_bytes - inference.peak_bytes <= largest + 1024


def test_fmad_multiplies_no_frozen_weight_s_missing_tangent(learner_and_batch):
    learner, batch = learner_and_batch(config={"hidden_size": 128}, gradient_method="fmad", lora_rank=1)
    with torch.no_grad(), FlopCounter() as forward:
        learner.objective(batch, 1.0)
    with FlopCounter() as training:
        step(learner, batch)
    assert 1.8 < training.total / forward.total < 2.2


@pytest.mark.parametrize("name", ["fmad", "zo"])
@torch.no_grad()
def test_measuring_leaves_the_derivative_as_it_is(learner_and_batch, name):
    learner, batch = learner_and_batch(gradient_method=name, lora_rank=2)
    plain = learner.method.differentiate(batch, 1, 0)
    with FlopCounter(), MemoryTracer():
        assert learner.method.differentiate(batch, 1, 0) == plain
