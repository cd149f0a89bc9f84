"""A tiny job of GRPO, and its formula on stock transformers."""

import itertools
import json
import os
import pkgutil
import signal
import statistics

import pytest
import torch
from transformers import AutoModelForCausalLM

from support import scenarios, tiny

REWARDS = '''
import os, signal, time

def low(completion_ids, kind, **_):
    """None for some replies, and the same for all replies to one row."""
    shares = [sum(token < 128 for token in ids) / len(ids) for ids in completion_ids]
    scores = zip(shares, kind, completion_ids)
    return [0.1 if own == "flat" else None if ids[0] % 7 == 0 else share for share, own, ids in scores]

def wanted(completions, completion_ids, kind, **_):
    letters = {"digits": b"0123456789", "letters": b"abcdefghij"}
    return [sum(token < 256 and token in letters[own] for token in ids) / 8 for ids, own in zip(completion_ids, kind)]

async def fixed(completions, **_):
    return [[-1, -2, None, None][place % 4] for place in range(len(completions))]

def noted(completion_ids, kind, trainer_state, **_):
    if trainer_state.max_steps:
        with open(os.environ["NOTES"], "a") as notes:
            print(trainer_state.global_step, file=notes)
    return low(completion_ids, kind)

def unrepeatable(completions, **_):
    return list(os.urandom(len(completions)))

def flat(completions, **_):
    return [0.5] * len(completions)

def troubled(completions, completion_ids, kind, trainer_state, **_):
    trouble = os.environ.get("TROUBLE") if trainer_state.global_step == 2 and "flat" in kind else None
    for completion, own in zip(completions, kind):
        if trouble == "raise" and own == "flat":
            raise KeyError("no such thing")
        if trouble == "stop":
            os.kill(os.getpid(), signal.SIGTERM)
        if trouble in ("hang", "stop"):
            time.sleep(100)
    return low(completion_ids, kind)
'''
ROWS = [{"prompt": "Say something, and then stop. " * 2 + kind, "kind": kind} for kind in ("a", "flat", "bb")]
GROUP, LIMIT = 4, 6


def write_job(folder):
    """The model has dropout, and generation settings that would make a group's replies all alike."""
    model = tiny.write_model(folder / "model", attention_dropout=0.3, initializer_range=0.05)
    (model / "generation_config.json").write_text(json.dumps({"top_k": 1, "do_sample": True, "eos_token_id": 256}))
    weights = AutoModelForCausalLM.from_pretrained(model)
    weights.model.embed_tokens.weight.data[:, 0] = 0.2
    weights.lm_head.weight.data[256, 0] = 1.6  # so that replies differ in length
    weights.save_pretrained(model)
    (folder / "rewards.py").write_text(REWARDS)
    return {
        "task": "grpo",
        "model": model,
        "data": tiny.write_rows(folder / "prompts.jsonl", ROWS),
        "reward_funcs": f"{folder / 'rewards.py'}:low",
        "num_generations": GROUP,
        "max_completion_length": LIMIT,
        "batch_size": 3,
        "max_steps": 4,
        "temperature": 0.7,
        "precision": "fp32",
        "micro_batch_tokens": 150,
        "optimizer": "sgd",
        "learning_rate": 0.5,
        "lr_scheduler_type": "constant",
        "warmup_steps": 0,
        "max_grad_norm": 0,
    }


def with_reward(job, name):
    return job | {"reward_funcs": job["reward_funcs"].replace(":low", f":{name}")}


def samples_of(run):
    return [json.loads(line) for line in (run / "completions.jsonl").read_text().splitlines()]


def logprobs(model, sample):
    logits = model(torch.tensor([sample["prompt_ids"] + sample["completion_ids"]])).logits[0]
    scores = (logits[len(sample["prompt_ids"]) - 1 : -1] / 0.7).log_softmax(-1)
    return scores.gather(1, torch.tensor(sample["completion_ids"])[:, None])[:, 0]


def advantages_of(samples):
    advantages = []
    for start in range(0, len(samples), GROUP):
        rewards = [sample["reward"] for sample in samples[start : start + GROUP]]
        given = [reward for reward in rewards if reward is not None]
        mean, deviation = statistics.mean(given), statistics.stdev(given) if len(given) > 1 else 0
        advantages += [0 if reward is None else (reward - mean) / (deviation + 1e-4) for reward in rewards]
    return advantages


def by_the_formula(job, samples):
    """The weights after the same steps of SGD, one sample at a time."""
    model, reference = (
        AutoModelForCausalLM.from_pretrained(job.get(key, job["model"])) for key in ("model", "ref_model")
    )
    start = {name: weight.clone() for name, weight in model.state_dict().items()}
    optimizer, kind = torch.optim.SGD(model.parameters(), job["learning_rate"]), job.get("loss_type", "dapo")
    for step in range(1, job["max_steps"] + 1):
        if new := [sample for sample in samples if sample["step"] == step]:
            own, advantages = new, advantages_of(new)
            assert [sample["advantage"] for sample in own] == pytest.approx(advantages, abs=1e-9)
            olds = [logprobs(model, sample).detach() for sample in own]
        total, tokens = 0, 0
        for sample, advantage, old in zip(own, advantages, olds, strict=True):
            if job.get("mask_truncated_completions") and sample["completion_ids"][-1] != 256:
                continue
            now = logprobs(model, sample)
            ratio, d = (now - old).exp(), logprobs(reference, sample).detach() - now
            clipped = ratio.clamp(0.8, 1 + job.get("epsilon_high", 0.2))
            losses = -torch.min(ratio * advantage, clipped * advantage) + job.get("beta", 0) * ratio * (d.exp() - d - 1)
            total, tokens = total + (losses.mean() if kind == "grpo" else losses.sum()), tokens + len(now)
        optimizer.zero_grad()
        if not tokens:
            continue
        (total / {"dapo": tokens, "grpo": len(own), "dr_grpo": len(own) * LIMIT}[kind]).backward()
        optimizer.step()
    return model.state_dict(), start


def assert_follows_the_formula(job, run):
    wanted, start = by_the_formula(job, samples_of(run))
    for name, found in tiny.final_weights(run).items():
        assert (found - wanted[name]).norm() <= 1e-4 * (wanted[name] - start[name]).norm() + 1e-6, name


def train_until_killed(settings, owner, name, call):
    """SIGKILL comes with that call of `owner.name`, counted from 0."""
    owner, calls = pkgutil.resolve_name(owner), itertools.count()
    function = getattr(owner, name)

    def dying(*arguments, **options):
        if next(calls) == call:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments, **options)

    setattr(owner, name, dying)
    scenarios.train(settings)
