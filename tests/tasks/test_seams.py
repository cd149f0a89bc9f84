"""A new objective needs no change to the source: it gets the stock gradient, is planned, and resumes exactly."""

import json

import pytest
import torch
from torch.nn.functional import logsigmoid
from transformers import AutoModelForCausalLM

import onward
from onward.audit.hooks import AuditHooks
from onward.engine.hooks import installed
from onward.tasks import TASKS
from support import scenarios, tiny, toy_tasks
from support.ranks import on_ranks

ONE_STEP_OF_SGD = {"optimizer": "sgd", "learning_rate": 1, "warmup_steps": 0, "max_grad_norm": 0, "max_steps": 1}
ROWS = tiny.sum_rows(7)


@pytest.fixture
def toy_job(tmp_path):
    tiny.write_model(tmp_path / "reference", seed=1, initializer_range=0.1)
    return {
        "model": tiny.write_model(tmp_path / "model", initializer_range=0.1),
        "data": tiny.write_rows(tmp_path / "sums.jsonl", ROWS),
        "batch_size": 7,
        "max_steps": 5,
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "precision": "fp32",
        "device": "cpu",
        "compile": False,
        "micro_batch_tokens": 100,
    }


def stock_dpo(folder):
    """The loss and its gradient, from one whole sequence at a time."""
    policy, reference = (AutoModelForCausalLM.from_pretrained(folder / name) for name in ("model", "reference"))

    def logprob(model, prompt, reply):
        logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        return logits.log_softmax(-1)[range(len(reply)), reply].sum()

    losses = []
    for row in ROWS:
        prompt, chosen = list(f"{row['prompt']}\n".encode()), [*row["completion"].encode(), 256]
        ours, theirs = (logprob(m, prompt, chosen) - logprob(m, prompt, chosen[:0:-1]) for m in (policy, reference))
        losses.append(-logsigmoid(toy_tasks.BETA * (ours - theirs.detach())))
    loss = torch.stack(losses).mean()
    loss.backward()
    return loss.item(), policy


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize(
    ("ranks", "extra"), [(1, {}), (1, {"activation_checkpointing": "full"}), (2, {"parallel": "fsdp"})], ids=str
)
def test_a_function_of_logprobs_over_a_forest_gets_the_stock_gradient(toy_job, tmp_path, fast_path, ranks, extra):
    settings = toy_job | ONE_STEP_OF_SGD | extra | {"fast_path": fast_path, "output_dir": tmp_path / "run"}
    on_ranks(ranks, scenarios.train_toy_task, "SigmoidDpo", settings).expect(0)
    loss, policy = stock_dpo(tmp_path)
    trained = tiny.final_weights(tmp_path / "run")
    assert tiny.losses(tmp_path / "run") == [pytest.approx(loss, rel=1e-5)]
    for name, weight in policy.named_parameters():
        assert (weight - trained[name] - weight.grad).norm() < 1e-3 * weight.grad.norm(), name


@pytest.mark.parametrize("task", [toy_tasks.SigmoidDpo, toy_tasks.LowBytes])
def test_it_resumes_bit_for_bit_from_within_a_step(toy_job, tmp_path, monkeypatch, task):
    monkeypatch.setitem(TASKS, "lm", task)
    whole, stopped = tmp_path / "whole", tmp_path / "stopped"
    onward.train(**toy_job, output_dir=whole)
    for stop_at in [(1, 1), (1, 2), (3, 1)]:
        with installed(AuditHooks(str(stopped), stop_at)):
            assert onward.train(**toy_job, output_dir=stopped).status == "stopped"
        assert tiny.checkpoint_names(stopped)[-1] == "step-{:08}.{:04}".format(*stop_at)
    onward.train(**toy_job, output_dir=stopped)
    assert tiny.last_state(stopped) == tiny.last_state(whole)
    assert tiny.history(stopped) == tiny.history(whole)


def test_an_on_policy_task_sees_the_present_weights_and_updates_even_with_nothing_to_learn(
    toy_job, tmp_path, monkeypatch
):
    monkeypatch.setitem(TASKS, "lm", toy_tasks.LowBytes)
    onward.train(**toy_job | {"max_steps": 20}, output_dir=tmp_path / "run")
    assert tiny.losses(tmp_path / "run", "largest_ratio") == pytest.approx([1] * 19, abs=1e-4)
    assert tiny.losses(tmp_path / "run", "grad_norm")[toy_tasks.LowBytes.EMPTY_STEP - 1] == 0
    rewards = tiny.losses(tmp_path / "run", "reward")
    assert sum(rewards[-3:]) > sum(rewards[:3]) + 0.3


def test_a_tasks_own_metric_is_evaluated_and_can_choose_the_best_checkpoint(toy_job, tmp_path, monkeypatch):
    monkeypatch.setitem(TASKS, "lm", toy_tasks.SigmoidDpo)
    best = {"eval_fraction": 0.3, "metric_for_best_model": "eval_margin", "greater_is_better": True}
    onward.train(**toy_job, **best, output_dir=tmp_path / "run")
    first, *_, last = tiny.losses(tmp_path / "run", "eval_margin")
    assert last > first and tiny.record(tmp_path / "run")["best_step"] == 5


@pytest.mark.parametrize("task", [toy_tasks.SigmoidDpo, toy_tasks.LowBytes])
def test_it_is_planned_from_its_own_loss(toy_job, monkeypatch, cli, task):
    def plan():
        result = cli("plan", *tiny.flags(**toy_job), "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    supervised = plan()
    monkeypatch.setitem(TASKS, "lm", task)
    planned = plan()
    weights = supervised["breakdown"]["weights"]
    assert planned["fits"] and not any("cautious" in str(value) for value in planned.values())
    assert planned["breakdown"]["weights"] == pytest.approx(weights, 0.01)
    assert planned["breakdown"]["activations"] != supervised["breakdown"]["activations"]
