"""Pairs of bytes, and the stock model's figures for them, one text at a time."""

import torch
from transformers import AutoModelForCausalLM

from support import tiny

END = 256
PAIRS = [
    {"prompt": f"Please say something about the number {7**n}: ", "chosen": "fine" * (1 + n % 3), "rejected": "no" * n}
    for n in range(1, 6)
]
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
    weights, wanted = tiny.final_weights(job["output_dir"]), model.state_dict()
    assert weights.keys() == wanted.keys()
    for name, weight in weights.items():
        assert (weight - wanted[name]).norm() <= 1e-4 * (wanted[name] - start[name]).norm() + 1e-6, name
