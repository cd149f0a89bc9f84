"""GRPO against its formula on stock transformers, from the samples that the run wrote down."""

import json
import os
import signal
import statistics

import pytest
import torch
from transformers import AutoModelForCausalLM

import onward
from onward.usercode import UserCodeError
from support import scenarios, tiny
from support.ranks import on_ranks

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


@pytest.fixture(scope="module")
def grpo(tmp_path_factory):
    """The model has dropout, and generation settings that would make a group's replies all alike."""
    folder = tmp_path_factory.mktemp("grpo")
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


@pytest.mark.parametrize(
    "changes",
    [
        {"mask_truncated_completions": True},
        {"loss_type": "grpo", "beta": 0.3, "fast_path": False},
        {"loss_type": "dr_grpo", "num_iterations": 2, "epsilon_high": 0.1, "beta": 0.1},
    ],
    ids=str,
)
def test_the_updates_follow_the_formula(grpo, tmp_path, no_report, changes):
    onward.train(**grpo | changes, output_dir=tmp_path)
    assert_follows_the_formula(grpo | changes, tmp_path)
    samples, log = samples_of(tmp_path), tiny.history(tmp_path)
    first = samples[: 3 * GROUP]
    assert len({sample["finished"] for sample in samples}) == 2 and None in [sample["reward"] for sample in samples]
    assert len({tuple(sample["completion_ids"]) for sample in first}) > GROUP
    assert log[0]["reward"] == pytest.approx(statistics.mean(s["reward"] for s in first if s["reward"] is not None))
    assert log[0]["completions/max_length"] == max(len(sample["completion_ids"]) for sample in first)
    assert max(tiny.losses(tmp_path, "sampling/sampling_logp_difference/max")) < 1e-4
    assert any(tiny.losses(tmp_path, "clip_ratio/region_mean")) == ("num_iterations" in changes)
    if not changes.get("beta"):
        learnt = [sample for sample in samples if sample["advantage"] and sample["finished"]]
        assert log[-1]["supervised_tokens"] == sum(len(sample["completion_ids"]) for sample in learnt)


def test_another_reference_follows_the_formula(grpo, other_model, tmp_path, no_report):
    job = grpo | {"beta": 0.3, "ref_model": other_model, "max_steps": 1}
    onward.train(**job, output_dir=tmp_path)
    assert_follows_the_formula(job, tmp_path)
    assert tiny.losses(tmp_path, "kl")[0] > 0.01


def test_sharded_ranks_follow_the_formula_across_a_stop(grpo, tmp_path):
    job = grpo | {"beta": 0.3, "max_steps": 3, "parallel": "fsdp", "output_dir": tmp_path}
    on_ranks(2, scenarios.train, job, stop_at=(1, 1)).expect(75)
    on_ranks(2, scenarios.train, job).expect(0)
    assert_follows_the_formula(job, tmp_path)


def test_stops_and_faults_anywhere_end_on_the_same_bits(grpo, tmp_path, no_report, monkeypatch, ends_the_same):
    from onward.generation import decoder
    from onward.train.trainer import Trainer

    job = with_reward(grpo, "troubled") | {"beta": 0.1, "lora_rank": 2, "num_iterations": 2, "max_steps": 6}
    job |= {
        "eval_data": tiny.write_rows(tmp_path / "held.jsonl", [{"prompt": "other", "kind": "a"}]),
        "eval_steps": "epoch",
    }
    onward.train(**job, output_dir=tmp_path / "a")
    job |= {"output_dir": tmp_path / "b"}

    def stopped_in(owner, name, call):
        function, calls = getattr(owner, name), iter(range(10_000))

        def signalling(*arguments):
            if next(calls) == call:
                os.kill(os.getpid(), signal.SIGTERM)
            return function(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(owner, name, signalling)
            assert onward.train(**job).status == "stopped"

    stopped_in(decoder, "draw", LIMIT + 1)
    stopped_in(Trainer, "accumulate", 1)
    stopped_in(Trainer, "update", 0)
    with (tmp_path / "b" / "completions.jsonl").open("a") as file:
        file.write('{"step": 3, "left by a kill')
    for trouble, error, message in [
        ("raise", UserCodeError, r"(?s)KeyError.*rewards.py, line \d+.*prompts.jsonl, line 2"),
        ("hang", UserCodeError, r"(?s)troubled gave no result within 0.3 s.*prompts.jsonl, line"),
    ]:
        monkeypatch.setenv("TROUBLE", trouble)
        with pytest.raises(error, match=message):
            onward.train(**job, **({"reward_timeout": "0.3s"} if trouble == "hang" else {}))
        assert tiny.checkpoint_names(tmp_path / "b")[-1] == "step-00000002"
    monkeypatch.setenv("TROUBLE", "stop")
    assert onward.train(**job).status == "stopped"
    monkeypatch.delenv("TROUBLE")
    onward.train(**job)
    ends_the_same(tmp_path / "b", tmp_path / "a")
    assert samples_of(tmp_path / "b") == samples_of(tmp_path / "a")
    assert [entry["step"] for entry in tiny.history(tmp_path / "a") if "eval_reward" in entry] == [0, 2, 4, 6]


def test_a_tiny_model_learns_what_each_prompt_wants(grpo, tmp_path, cli, capsys):
    rows = [{"prompt": "count:", "kind": "digits"}, {"prompt": "spell!", "kind": "letters"}]
    onward.train(
        task="grpo",
        model=tiny.write_model(tmp_path / "model"),
        data=tiny.write_rows(tmp_path / "two.jsonl", rows),
        reward_funcs=with_reward(grpo, "wanted")["reward_funcs"],
        prompt_separator="",
        num_generations=32,
        max_completion_length=8,
        max_steps=60,
        learning_rate=1e-2,
        precision="fp32",
        output_dir=tmp_path / "run",
    )
    rewards = tiny.losses(tmp_path / "run", "reward")
    assert rewards[0] < 0.1 and statistics.mean(rewards[-5:]) > 0.9

    reached = statistics.mean(rewards[-6:])
    assert f"Reward {reached:.4g}, from" in capsys.readouterr().err
    assert f"Reward: {reached:.4g}, from" in cli("status", tmp_path / "run").stdout
    assert json.loads(cli("status", tmp_path / "run", "--json").stdout)["reward"] == pytest.approx(reached)
    card = (tmp_path / "run" / "final" / "README.md").read_text()
    assert f"reward: {round(rewards[-1], 4)}" in card and "- wanted" in card and " loss:" not in card
    (run,) = json.loads(cli("report", tmp_path / "run", "--json").stdout)["runs"]
    assert {found["kind"] for found in run["findings"] if found["alarm"]} == {"truncated_replies"}
    assert "unchecked" not in run


@pytest.mark.parametrize(
    ("reward", "changes", "message"),
    [
        ("flat", {}, "No group ever had a spread of reward"),
        ("flat", {"beta": 0.1, "weight_decay": 0.1, "logging_steps": 5}, "No group ever had a spread of reward"),
        ("low", {"mask_truncated_completions": True, "max_completion_length": 2}, "Every reply"),
    ],
)
def test_a_run_that_its_rewards_taught_nothing_is_told_why(grpo, tmp_path, no_report, reward, changes, message):
    job = with_reward(grpo, reward) | changes | {"max_steps": 2, "output_dir": tmp_path / "run"}
    if reward == "low":
        job |= {"model": tiny.write_model(tmp_path / "model"), "top_k": 8}
    with pytest.raises(onward.OnwardError, match=message):
        onward.train(**job)
    assert not (tmp_path / "run" / "final").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward_funcs": []}, "needs reward_funcs"),
        ({"reward_weights": [1, 2]}, "2 reward_weights for 1"),
        ({"num_generations": 1}, "Use 2 or more"),
        ({"loss_type": "sigmoid"}, "dapo, grpo, dr_grpo"),
        ({"reward_funcs": "exact_match"}, "none has an answer"),
        ({"reward_funcs": [lambda solution, **_: []]}, "solution, which is not a column"),
    ],
)
def test_bad_settings_are_refused_before_the_model_loads(grpo, tmp_path, changes, message, monkeypatch):
    monkeypatch.setattr("onward.models.loading.ModelSpec.pretrained", None)
    with pytest.raises(onward.OnwardError, match=message):
        onward.train(**grpo | changes, output_dir=tmp_path / "run")
