"""A step's gradient does not depend on the ranks. The answers come from transformers and torch alone."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from support import scenarios, tiny
from support.ranks import on_ranks

ROWS = [
    {"prompt": f"say {n}:", "completion": "abcdefg"[n % 7 :].ljust(n, "!")[:n]} for n in (1, 2, 5, 17, 40, 77, 130, 199)
]


def summed_loss(model, rows):
    """And the counts of targets and of right predictions."""
    loss = targets = correct = 0
    for row in rows:
        prompt, answer = list(f"{row['prompt']}\n".encode()), [*row["completion"].encode(), 256]
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        loss += torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="sum")
        targets, correct = targets + len(answer), correct + int((logits.argmax(-1) == torch.tensor(answer)).sum())
    return loss, targets, correct


def sgd_job(model, rows, tmp_path):
    """At a learning rate of 1, the change of the weights is the gradient."""
    return {
        "model": model,
        "data": tiny.write_rows(tmp_path / "rows.jsonl", rows),
        "batch_size": len(rows),
        "max_steps": 1,
        "optimizer": "sgd",
        "learning_rate": 1,
        "lr_scheduler_type": "constant",
        "warmup_steps": 0,
        "weight_decay": 0,
        "max_grad_norm": 0,
        "precision": "fp32",
        "device": "cpu",
        "compile": False,
        "micro_batch_tokens": 150,
        "output_dir": tmp_path / "run",
    }


@pytest.mark.parametrize(
    ("ranks", "examples", "extra"),
    [
        (2, 8, {"parallel": "ddp"}),
        (2, 8, {"parallel": "fsdp", "max_grad_norm": 0.1, "activation_checkpointing": "full"}),
        (3, 2, {"parallel": "ddp", "max_grad_norm": 0.1, "activation_checkpointing": "full"}),
        (3, 2, {"parallel": "fsdp"}),
        (3, 8, {"parallel": "fsdp", "fast_path": False, "activation_checkpointing": 0.5}),
        (2, 8, {"parallel": "fsdp", "precision": "bf16"}),
    ],
    ids=str,
)
def test_gradient_loss_and_evaluation_match_one_whole_batch(odd_model, tmp_path, ranks, examples, extra):
    """Examples of 1 to 200 targets, over ranks, give the gradient and the loss of one batch."""
    rows, held_out = ROWS[-examples:], tiny.sum_rows(7)
    job = sgd_job(odd_model, rows, tmp_path) | extra | {"eval_data": tiny.write_rows(tmp_path / "e.jsonl", held_out)}
    ended = on_ranks(ranks, scenarios.train, job).expect(0)
    assert not any(ended.outputs[1:])

    model, tolerance = AutoModelForCausalLM.from_pretrained(odd_model), 1e-5 if job["precision"] == "fp32" else 3e-2
    loss, targets, _ = summed_loss(model, rows)
    (loss / targets).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), job["max_grad_norm"] or float("inf"))
    assert norm > job["max_grad_norm"]
    trained = tiny.final_weights(job["output_dir"])
    assert trained.keys() == dict(model.named_parameters()).keys()
    wanted = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    found = torch.cat([(parameter - trained[name]).flatten() for name, parameter in model.named_parameters()])
    assert (found - wanted).norm() < tolerance * wanted.norm()
    assert tiny.losses(job["output_dir"]) == pytest.approx([loss.item() / targets], rel=tolerance)
    assert tiny.losses(job["output_dir"], "grad_norm") == pytest.approx([norm.item()], rel=tolerance)

    final = AutoModelForCausalLM.from_pretrained(job["output_dir"] / "final")
    assert final.lm_head.weight is final.model.embed_tokens.weight
    measured = [summed_loss(stage, held_out) for stage in (model, final)]
    wanted_losses = [loss.item() / targets for loss, targets, _ in measured]
    assert tiny.losses(job["output_dir"], "eval_loss") == pytest.approx(wanted_losses, rel=tolerance)
    if job["precision"] == "fp32":
        assert tiny.losses(job["output_dir"], "eval_mean_token_accuracy") == [
            right / targets for _, targets, right in measured
        ]


@pytest.mark.parametrize(
    ("rows", "extra", "modes"),
    [
        (ROWS, {"lora_rank": 3, "lora_modules_to_save": "norm"}, ("ddp", "fsdp")),
        ([{"text": row["completion"], "label": n % 3} for n, row in enumerate(ROWS)], {"task": "classify"}, ("fsdp",)),
    ],
    ids=["lora", "classifier"],
)
def test_weights_that_begin_at_random_train_as_on_one_rank(odd_model, tmp_path, rows, extra, modes):
    job = sgd_job(odd_model, rows, tmp_path) | extra | {"max_steps": 2, "learning_rate": 0.1}
    on_ranks(1, scenarios.train, job).expect(0)
    for mode in modes:
        on_ranks(2, scenarios.train, job | {"parallel": mode, "output_dir": tmp_path / mode}).expect(0)
        found, wanted = tiny.final_weights(tmp_path / mode), tiny.final_weights(job["output_dir"])
        torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("extra", [{}, {"lora_rank": 3}], ids=["whole", "lora"])
def test_sharded_experts_with_sinks_and_a_router_loss_train_as_on_one_ranks_stock_path(tmp_path, extra):
    """The shortest row leaves most experts idle on its rank."""
    routed = {"num_local_experts": 15, "head_dim": 8, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    model = tiny.write_model(tmp_path / "model", "gpt_oss", **routed)
    job = sgd_job(model, ROWS[::4], tmp_path) | extra | {"max_steps": 2, "learning_rate": 0.1}
    on_ranks(1, scenarios.train, job | {"fast_path": False}).expect(0)
    sharded = {"parallel": "fsdp", "fast_path": True, "activation_checkpointing": 0.5, "output_dir": tmp_path / "fsdp"}
    on_ranks(2, scenarios.train, job | sharded).expect(0)
    found, wanted = tiny.final_weights(tmp_path / "fsdp"), tiny.final_weights(job["output_dir"])
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-6)


def test_zeroth_order_steps_as_on_one_rank(odd_model, tmp_path):
    """A difference of two losses magnifies their rounding, hence the wide perturbation."""
    job = sgd_job(odd_model, ROWS, tmp_path) | {"gradient_method": "zo", "zo_epsilon": 0.01, "learning_rate": 0.01}
    for ranks in (1, 2):
        on_ranks(ranks, scenarios.train, job | {"output_dir": tmp_path / str(ranks)}).expect(0)
    start, one, two = load_file(odd_model / "model.safetensors"), *(tiny.final_weights(tmp_path / n) for n in "12")
    for name in one:
        assert (two[name] - one[name]).norm() < 1e-2 * (one[name] - start[name]).norm()
