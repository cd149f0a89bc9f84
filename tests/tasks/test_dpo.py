"""DPO against its formulas on stock transformers, and against TRL."""

import json
import math
import os
import signal

import pytest
import torch
from torch.nn.functional import logsigmoid

import onward
from onward.settings.load import load_settings
from onward.settings.tasks import DpoSettings
from onward.tasks.dpo import Dpo
from onward.train import reference as stage
from onward.train.trainer import Trainer
from support import scenarios, tiny
from support.preferences import OF_TOKENS, PAIRS, REWARDS, assert_follows, assert_follows_trl, load, token_logprobs
from support.ranks import on_ranks

pytestmark = pytest.mark.usefixtures("no_report")


def formula(job):
    kind, beta, smoothing = job.get("loss_type", "sigmoid"), 0.1, job.get("label_smoothing", 0)
    reference = load(job.get("ref_model", job["model"])).requires_grad_(False)

    def of_pair(model, row):
        own, before = (
            [token_logprobs(one, row["prompt"], row[side]) for side in ("chosen", "rejected")]
            for one in (model, reference)
        )
        z = beta * ((own[0] - before[0]).sum() - (own[1] - before[1]).sum())
        per_token = (own[0] - before[0]).mean() - (own[1] - before[1]).mean()
        odds = [one.mean().exp() / (1 - one.mean().exp()) for one in own]
        return {
            "sigmoid": -logsigmoid(z),
            "hinge": (1 - z).relu(),
            "robust": (smoothing * logsigmoid(-z) - (1 - smoothing) * logsigmoid(z)) / (1 - 2 * smoothing),
            "ipo": (per_token - 1 / (2 * beta)) ** 2,
            "sigmoid_norm": -logsigmoid(beta * per_token),
            "simpo": -logsigmoid(beta * (own[0].mean() - own[1].mean()) - 0.5),
            "orpo": -beta * logsigmoid((odds[0] / odds[1]).log()),
        }[kind]

    def loss_of(model, _):
        chosen = [token_logprobs(model, row["prompt"], row["chosen"], with_prompt=kind == "orpo") for row in PAIRS]
        weight = 1 if kind == "orpo" else job.get("sft_weight", 0)
        return torch.stack([of_pair(model, row) for row in PAIRS]).mean() - weight * torch.cat(chosen).mean()

    return loss_of


@pytest.mark.parametrize(
    "changes",
    [
        {"sft_weight": 0.3},
        {"loss_type": "ipo", "learning_rate": 0.002},
        {"loss_type": "hinge", "fast_path": False},
        {"loss_type": "robust", "label_smoothing": 0.2, "ref_model": True},
        {"loss_type": "sigmoid_norm"},
        {"loss_type": "simpo"},
        {"loss_type": "orpo"},
    ],
    ids=str,
)
def test_the_updates_follow_the_formula_and_trl(dpo, other_model, changes):
    job = dpo | changes | ({"ref_model": other_model} if "ref_model" in changes else {})
    onward.train(**job)
    assert_follows(job, formula(job))

    kind, smoothing = job.get("loss_type", "sigmoid"), job.get("label_smoothing", 0)
    if kind == "simpo":
        assert_follows_trl(job, "trl.experimental.cpo.CPO", PAIRS, REWARDS, loss_type=kind, cpo_alpha=0)
    elif kind == "orpo":
        metrics = (*REWARDS, "rewards/accuracies", "nll_loss", "log_odds_ratio", "log_odds_chosen")
        assert_follows_trl(job, "trl.experimental.orpo.ORPO", PAIRS, metrics)
    else:
        losses = {"loss_type": [kind, "sft"], "loss_weights": [1, job.get("sft_weight", 0)]}
        metrics = (*REWARDS, *OF_TOKENS, "mean_token_accuracy")
        assert_follows_trl(job, "trl.DPO", PAIRS, metrics, label_smoothing=smoothing, **losses)


def test_sharded_ranks_follow_the_formula_across_a_stop(dpo):
    job = dpo | {"parallel": "fsdp", "sft_weight": 0.3}
    on_ranks(2, scenarios.train, job, stop_at=(1, 1)).expect(75)
    on_ranks(2, scenarios.train, job).expect(0)
    assert_follows(job, formula(job))


def test_stops_while_scoring_and_within_a_step_end_on_the_same_bits(dpo, tmp_path, monkeypatch, ends_the_same):
    held_out = tiny.write_rows(tmp_path / "held.jsonl", [row | {"prompt": "And? "} for row in PAIRS[:2]])
    job = dpo | {"batch_size": 2, "max_steps": 5, "eval_data": held_out, "optimizer": "adamw", "learning_rate": 1e-3}
    job |= {"micro_batch_tokens": 60, "eval_steps": 0}
    onward.train(**job | {"output_dir": tmp_path / "whole"})
    scored, sums_under = [], stage.sums_under

    def counting(batcher, examples, *others):
        if len(scored) == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        scored.append(len(examples))
        return sums_under(batcher, examples, *others)

    monkeypatch.setattr(stage, "sums_under", counting)
    assert onward.train(**job).status == "stopped"
    scores = dpo["output_dir"] / "reference_scores.jsonl"
    scores.write_text(scores.read_text() + '{"sums": {"left by a kill')
    with monkeypatch.context() as patch:
        accumulate = Trainer.accumulate

        def signalling(trainer, micro):
            if micro.step == 4:
                os.kill(os.getpid(), signal.SIGTERM)
            accumulate(trainer, micro)

        patch.setattr(Trainer, "accumulate", signalling)
        assert onward.train(**job).status == "stopped"
    assert scored == [2, 2, 2, 1, 2]  # the second of them was cut short, and the second epoch needs none
    scores.unlink()  # they then come from the first weights again, and not from the checkpoint's
    onward.train(**job)
    ends_the_same(dpo["output_dir"], tmp_path / "whole")

    last = tiny.history(dpo["output_dir"])[-1]
    figures = onward.evaluate(dpo["output_dir"], held_out, ref_model=dpo["model"])
    for key in ("loss", "rewards/margins", "rewards/accuracies"):
        assert figures[key] == pytest.approx(last[f"eval_{key}"], abs=1e-5)


def test_rows_that_a_resume_brings_or_cuts_anew_are_scored_by_the_starting_model(dpo, tmp_path):
    held_out = [row | {"prompt": "And? "} for row in PAIRS]
    assert onward.train(**dpo, stop_at_step=1).status == "stopped"
    onward.train(**dpo, eval_data=held_out, max_length=47, allow_changes=["eval_data", "data", "max_length"])
    last = {key: value for entry in tiny.history(dpo["output_dir"]) for key, value in entry.items()}
    start = load(dpo["model"]).requires_grad_(False)
    for lead, rows in (("", PAIRS), ("eval_", held_out)):
        sums = [token_logprobs(start, row["prompt"], row["chosen"])[: 47 - len(row["prompt"])].sum() for row in rows]
        reward = last[f"{lead}rewards/chosen"]
        assert abs(reward) > 0.01
        assert last[f"{lead}logps/chosen"] - reward / 0.1 == pytest.approx(float(sum(sums)) / len(rows), abs=1e-3)


def test_the_reference_has_the_adapter_that_the_run_began_from_and_only_the_rows_in_use(dpo, tmp_path):
    onward.train(**dpo | {"lora_rank": 2, "learning_rate": 0.5, "output_dir": tmp_path / "first"})
    job = dpo | {"model": tmp_path / "first", "lora_rank": 2, "max_steps": 1, "batch_size": 3}
    onward.train(**job)
    assert tiny.losses(tmp_path / "first")[1] < 0.6
    assert tiny.losses(job["output_dir"]) == pytest.approx([math.log(2)], abs=1e-6)
    lines = (job["output_dir"] / "reference_scores.jsonl").read_text().splitlines()
    assert sum(len(json.loads(line).get("sums", ())) for line in lines) == 3


def test_a_model_that_differs_from_itself_at_the_start_is_caught(dpo, monkeypatch):
    monkeypatch.setattr(DpoSettings, "has_dropout", True)
    with pytest.raises(onward.OnwardError, match="more than rounding"):
        onward.train(**dpo, fast_path=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_orpo_is_finite_for_a_reply_that_is_certain(dtype):
    task = Dpo(load_settings(None, {"model": "m", "data": "d", "task": "dpo", "loss_type": "orpo", "beta": 0.1}))
    logps = torch.tensor([[0.0, -1.0], [-1.0, 0.0]], dtype=dtype, requires_grad=True)
    losses = task._losses(logps, logps)
    losses.sum().backward()
    assert losses.isfinite().all() and logps.grad.isfinite().all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"label_smoothing": 0.1}, "without loss_type: robust"),
        ({"loss_type": "simpo", "ref_model": "other"}, "has a reference"),
        ({"simpo_gamma": 1}, "without loss_type: simpo"),
        ({"beta": 0}, "no gradient"),
        ({"train_on": "all"}, "judges replies"),
        ({"task": "kto", "batch_size": 1}, "2 or more"),
        ({"task": "distill"}, "needs a teacher_model"),
        ({"task": "lm", "ref_model": "other"}, "task: dpo or kto or grpo"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(changes, message):
    with pytest.raises(onward.InputError, match=message):
        load_settings(None, {"model": "m", "data": "d", "task": "dpo"} | changes)
