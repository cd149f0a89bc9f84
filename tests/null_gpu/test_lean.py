"""The update of 8-bit moments and bf16 weights."""

import pytest
import torch
from torch import nn

from onward.optim.blockwise import AdamW8bit
from support import null_gpu

pytestmark = pytest.mark.null_gpu


@pytest.mark.parametrize(("compiled", "most_launches"), [(True, 20), (False, 100)])
def test_an_update_never_waits_and_its_launches_do_not_grow_with_the_tensors(compiled, most_launches):
    weights = [nn.Parameter(torch.empty(256, 1024, dtype=torch.bfloat16, device="cuda")) for _ in range(64)]
    for weight in weights:
        weight.grad = torch.empty_like(weight)
    names = {weight: str(place) for place, weight in enumerate(weights)}
    optimizer = AdamW8bit(weights, {"betas": (0.9, 0.999), "eps": 1e-8}, names, 0, compiled=compiled)
    optimizer.step()
    with null_gpu.counting() as counts:
        optimizer.step(0.5)
    assert counts.syncs == 0 and counts.launches <= most_launches
    assert bool(counts.triton) == compiled
