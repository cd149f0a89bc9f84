"""Gemma 4's later blocks read keys that earlier ones made, across FSDP's units."""

import torch

from distributed.test_gradients import sgd_job, summed_loss
from models.test_gemma4 import gemma4
from onward.data.tokenizer import byte_tokenizer
from support import scenarios, tiny
from support.ranks import on_ranks


def test_under_fsdp_a_step_that_is_stopped_halfway_has_the_stock_gradient_and_the_same_bits(tmp_path):
    model, rows = gemma4(), tiny.sum_rows(8)
    model.save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    job = sgd_job(tmp_path / "model", rows, tmp_path) | {"parallel": "fsdp", "fast_path": True}
    job |= {"activation_checkpointing": 0.5, "micro_batch_tokens": 70}
    on_ranks(2, scenarios.train, job | {"output_dir": tmp_path / "whole"}).expect(0)
    on_ranks(2, scenarios.train, job, stop_at=(0, 1)).expect(75)
    on_ranks(2, scenarios.train, job).expect(0)
    assert tiny.last_state(tmp_path / "run") == tiny.last_state(tmp_path / "whole")

    loss, targets, _ = summed_loss(model, rows)
    (loss / targets).backward()
    trained = tiny.final_weights(tmp_path / "run")
    for name, weight in model.named_parameters():
        rounding = torch.finfo().eps * weight.norm()  # of the update itself
        assert (weight - trained[name] - weight.grad).norm() < 1e-4 * weight.grad.norm() + rounding, name
