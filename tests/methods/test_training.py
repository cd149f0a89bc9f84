"""fmad and zo in `onward train`."""

import json
import math
import signal

import pytest
import torch
from safetensors.torch import load_file

from onward.methods.forward_only import Derivatives, ForwardOnly
from support import tiny
from support.tiny import flags


@pytest.mark.parametrize(
    ("task", "extra"),
    [
        ("job", {"gradient_method": "zo", "optimizer": "sgd", "directions": 2}),
        ("job", {"gradient_method": "fmad", "optimizer": "muon", "lora_rank": 2, "lora_dropout": 0.1}),
        ("classify_job", {"gradient_method": "zo", "lora_rank": 2}),
        ("classify_job", {"gradient_method": "fmad"}),
    ],
    ids=str,
)
def test_a_stop_within_a_step_ends_on_the_uninterrupted_bits(cli, request, tmp_path, monkeypatch, task, extra):
    command = ("train", *flags(**request.getfixturevalue(task) | extra | {"max_steps": 3}), "--output-dir")
    assert cli(*command, tmp_path / "a").returncode == 0
    accumulate = ForwardOnly.accumulate

    def signalled(method, batch, scale, step):
        if step == 2:
            signal.raise_signal(signal.SIGTERM)
        return accumulate(method, batch, scale, step)

    with monkeypatch.context() as patch:
        patch.setattr(ForwardOnly, "accumulate", signalled)
        assert cli(*command, tmp_path / "b").returncode == 75
    assert tiny.checkpoint_names(tmp_path / "b") == ["step-00000001.0001"]
    assert cli(*command, tmp_path / "b").returncode == 0
    assert tiny.last_state(tmp_path / "b") == tiny.last_state(tmp_path / "a")
    assert json.dumps(tiny.history(tmp_path / "b")) == json.dumps(tiny.history(tmp_path / "a"))


def test_zo_at_a_learning_rate_of_zero_keeps_every_bit(cli, job, tmp_path):
    """Perturbing weights and putting them back leaves them changed, and 16 bits lose the difference."""
    settings = job | {
        "gradient_method": "zo",
        "optimizer": "sgd",
        "learning_rate": 0,
        "batch_size": 1,
        "max_steps": 100,
    }
    assert cli("train", *flags(**settings, output_dir=tmp_path / "run")).returncode == 0
    before, after = load_file(job["model"] / "model.safetensors"), tiny.final_weights(tmp_path / "run")
    assert all(torch.equal(after[key].view(torch.int32), weight.view(torch.int32)) for key, weight in before.items())
    for precision in ("fp16", "bf16"):
        refused = cli("train", *flags(**settings | {"precision": precision}, output_dir=tmp_path / precision))
        assert refused.returncode == 2 and "precision: fp32" in refused.stderr
    overflowing = cli("train", *flags(**settings, zo_epsilon=1e38, output_dir=tmp_path / "overflow"))
    assert overflowing.returncode == 1
    logged = tiny.losses(tmp_path / "overflow")
    assert logged and all(loss is None or not math.isfinite(loss) for loss in logged)


def test_a_model_without_a_forward_mode_rule_is_refused_before_anything_is_written(cli, job, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "silu", lambda x, **_: x * torch.cdist(x, x).mean())
    result = cli("train", *flags(**job, gradient_method="fmad", fast_path=False, output_dir=tmp_path / "run"))
    assert result.returncode == 2 and "dist" in result.stderr and "Use zo" in result.stderr
    assert not (tmp_path / "run").exists()


class TwoRanks:
    """The second rank's term is given."""

    def __init__(self, other):
        self.other = other

    def gather(self, value):
        return [value, self.other]


def test_the_pending_derivatives_cover_all_ranks_so_that_one_rank_can_resume(train_state_and_batch):
    (one, first), (two, second), (whole, _) = (
        train_state_and_batch(gradient_method="zo", directions=2, lengths=lengths) for lengths in ((5,), (9,), (5,))
    )
    two.method.accumulate(second, 0.25, 1)
    one.method.world = TwoRanks(two.method.derivatives.sums)
    one.method.accumulate(first, 0.5, 1)
    two.method.pending["directions"].load_state_dict(one.method.pending["directions"].state_dict())
    two.method.accumulate(first, 0.25, 1)
    for batch, scale in ((first, 0.5), (second, 0.25), (first, 0.25)):
        whole.method.accumulate(batch, scale, 1)
    assert two.method.derivatives.sums == whole.method.derivatives.sums


def test_derivatives_along_another_device_s_directions_are_dropped_with_a_warning(capsys):
    derivatives = Derivatives([0.0], "cpu")
    derivatives.load_state_dict({"sums": [1.5], "device": "cuda"})
    assert derivatives.sums == [0.0] and "began on cuda" in capsys.readouterr().err
