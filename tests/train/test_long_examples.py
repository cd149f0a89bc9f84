"""Offloaded activations and tiled MLPs."""

import weakref

import pytest
import torch

from onward.models import offload
from onward.models.patches import Patches
from support import scenarios, tiny
from support.ranks import on_ranks

BOTH = {"offload_activations": True, "tiled_mlp": True}


@pytest.fixture
def train(cli, job, tmp_path, no_report):
    def run(name, **settings):
        return cli("train", *tiny.flags(**job | {"max_steps": 3, "output_dir": tmp_path / name} | settings))

    return run


@pytest.mark.parametrize("by_keyword", [False, True])
def test_an_offloaded_input_is_freed_and_comes_back_in_its_layout(monkeypatch, by_keyword):
    class Block(torch.nn.Module):
        def forward(self, hidden_states):
            strides.append(hidden_states.stride())
            return hidden_states.sin()

    monkeypatch.setattr(offload, "_PIECE_BYTES", 40)
    block, patches, strides = Block(), Patches(), []
    patches.recompute([block], offload=True)
    leaf = torch.randn(3, 5, 7, requires_grad=True)
    hidden = (2 * leaf).permute(2, 0, 1)
    storage = weakref.ref(hidden.untyped_storage())
    with patches.applied():
        output = block(hidden_states=hidden) if by_keyword else block(hidden)
    del hidden
    assert storage() is None
    output.sum().backward()
    assert strides == [(1, 35, 7)] * 2
    assert torch.equal(leaf.grad, 2 * (2 * leaf).cos())


@pytest.mark.parametrize("fast_path", [True, False])
def test_offloading_changes_no_bit_even_when_a_resume_turns_it_on(train, tmp_path, fast_path):
    settings = {"fast_path": fast_path, "activation_checkpointing": "full"}
    assert train("plain", **settings).returncode == 0
    assert train("moved", **settings, stop_at_step=1).returncode == 75
    resumed = train("moved", **settings, offload_activations=True)
    assert "bit for bit" in resumed.stderr and "Offloaded: nothing is saved" in resumed.stderr
    assert tiny.last_state(tmp_path / "moved") == tiny.last_state(tmp_path / "plain")


def test_a_tiled_run_resumes_exactly(train, tmp_path, ends_the_same):
    assert "Tiled MLP: each MLP" in train("whole", **BOTH, precision="bf16").stderr
    assert [train("resumed", **BOTH, precision="bf16", stop_at_step=2).returncode for _ in range(2)] == [75, 0]
    ends_the_same(tmp_path / "resumed", tmp_path / "whole")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"offload_activations": True, "activation_checkpointing": 0}, "only the inputs of recomputed blocks"),
        ({"tiled_mlp": True, "lora_rank": 2, "lora_target_modules": "lm_head"}, "does not take the fast path"),
    ],
)
def test_what_would_have_no_effect_is_refused(train, settings, words):
    refused = train("run", **settings)
    assert refused.returncode == 2 and words in refused.stderr


def test_under_fsdp_both_keep_the_gradient_and_resume_exactly(short_job, odd_model, tmp_path, ends_the_same):
    job = short_job | {"model": odd_model, "parallel": "fsdp", "max_steps": 2, "optimizer": "sgd", "warmup_steps": 0}
    plain, whole, resumed = ({"output_dir": tmp_path / name} for name in ("plain", "whole", "resumed"))
    on_ranks(2, scenarios.train, job | plain).expect(0)
    on_ranks(2, scenarios.train, job | BOTH | whole).expect(0)
    for code in (75, 0):
        on_ranks(2, scenarios.train, job | BOTH | resumed | {"stop_at_step": 1}).expect(code)
    torch.testing.assert_close(
        tiny.final_weights(tmp_path / "whole"), tiny.final_weights(tmp_path / "plain"), rtol=1e-5, atol=1e-8
    )
    ends_the_same(tmp_path / "resumed", tmp_path / "whole")
