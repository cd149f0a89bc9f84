"""Convolutions and linear attention, with fla's kernels where they are installed and the card suits them."""

import pytest
import torch

from null_gpu.test_memory import LENGTHS, model, train
from onward.models.fast.recurrent import fla_kernels

pytestmark = pytest.mark.null_gpu

QWEN_SMALL = model(
    "qwen3_5_text", 1024, 3584, 24, 8, 2, 248320, tied=True, linear_num_key_heads=16, linear_num_value_heads=16
)


@pytest.mark.parametrize("kernels", ["fla", "torch"])
def test_qwen_3_5_keeps_its_prediction_and_never_waits(kernels, full_size_job, monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("run `make test-cuda-path CARD=h100`")
    if kernels == "fla":
        pytest.importorskip("fla")
        monkeypatch.setattr("triton.runtime.Autotuner._bench", lambda *_, **__: pytest.fail("a kernel was timed"))
    else:
        monkeypatch.setattr(fla_kernels, "obstacle", lambda *_: "fla is left out")
    plan, reserved, counts = train(full_size_job(*QWEN_SMALL, LENGTHS["short"][:48], max_steps=3, compile=False))
    print(counts)
    assert plan.choices.fast_path and plan.reasons["recurrent_layers"].startswith(kernels)
    assert reserved <= plan.peak <= 1.1 * reserved
    assert not counts.waits and (counts.triton > 0) == (kernels == "fla")
