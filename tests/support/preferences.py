"""Pairs of bytes, and the stock model's figures for them, one text at a time."""

import importlib

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import tiny

END = 256
PAIRS = [
    {"prompt": f"Please say something about the number {7**n}: ", "chosen": "fine" * (1 + n % 3), "rejected": "no" * n}
    for n in range(1, 6)
]
REWARDS = ("rewards/margins", "rewards/chosen", "rewards/rejected")
OF_TOKENS = ("logps/chosen", "logps/rejected", "logits/chosen", "logits/rejected", "entropy")
SGD = {
    "batch_size": len(PAIRS),
    "max_steps": 2,
    "precision": "fp32",
    "micro_batch_tokens": 150,
    "optimizer": "sgd",
    "learning_rate": 0.05,
    "lr_scheduler_type": "constant",
    "warmup_steps": 0,
    "max_grad_norm": 0,
}


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def ids_of(prompt, reply):
    return torch.tensor([[*(prompt + reply).encode(), END]])


def token_logprobs(model, prompt, reply, *, with_prompt=False):
    ids = ids_of(prompt, reply)
    logprobs = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    return logprobs if with_prompt else logprobs[len(prompt) - 1 :]


def assert_follows(job, loss_of, model=None):
    """The run's losses and its change of the weights are those of the same steps of SGD on `loss_of(model, step)`."""
    model = model or load(job["model"])
    start = {name: weight.clone() for name, weight in model.state_dict().items()}
    optimizer, losses = torch.optim.SGD(model.parameters(), job["learning_rate"]), []
    for step in range(job["max_steps"]):
        optimizer.zero_grad()
        losses.append(loss_of(model, step))
        losses[-1].backward()
        optimizer.step()
    found = torch.tensor(tiny.losses(job["output_dir"]))
    torch.testing.assert_close(found, torch.stack(losses).detach(), rtol=1e-4, atol=1e-6)
    _assert_same_change(job, start, model)


def assert_follows_trl(job, trainer, rows, metrics, model=None, **arguments):
    """The run's log and its change of the weights are those of TRL's trainer, with all `rows` as one batch."""
    datasets, _ = pytest.importorskip("datasets"), pytest.importorskip("trl")
    module, _, name = trainer.rpartition(".")
    library = importlib.import_module(module)
    config = getattr(library, f"{name}Config")(
        output_dir=f"{job['output_dir']}-trl",
        per_device_train_batch_size=len(rows),
        optim="sgd",
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        gradient_checkpointing=False,
        **{key: job[key] for key in ("max_steps", "learning_rate", "lr_scheduler_type", "max_grad_norm")},
        **arguments,
    )
    model = model or AutoModelForCausalLM.from_pretrained(job["model"], attention_dropout=0.0)  # TRL would leave it on
    start = {name: weight.clone() for name, weight in model.state_dict().items()}
    peer = getattr(library, f"{name}Trainer")(
        model,
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(job["model"]),
        **{"ref_model": load(job["ref_model"])} if "ref_model" in job else {},
    )
    peer.train()
    for ours, theirs in zip(tiny.history(job["output_dir"]), peer.state.log_history[:-1], strict=True):
        for key in ("loss", "grad_norm", *metrics):
            assert ours[key] == pytest.approx(theirs[key], rel=1e-4, abs=1e-5), key
    _assert_same_change(job, start, peer.model)


def _assert_same_change(job, start, model):
    weights, wanted = tiny.final_weights(job["output_dir"]), model.state_dict()
    assert weights.keys() == wanted.keys()
    for name, weight in weights.items():
        assert (weight - wanted[name]).norm() <= 1e-4 * (wanted[name] - start[name]).norm() + 1e-6, name
