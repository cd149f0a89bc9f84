"""Distillation against the divergence of whole logits from stock transformers."""

import json
import shutil

import pytest
import torch

import onward
from support import scenarios, tiny
from support.preferences import PAIRS, SGD, assert_follows, ids_of, load
from support.ranks import on_ranks

pytestmark = pytest.mark.usefixtures("no_report")
ROWS = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS]


@pytest.fixture
def distill(policy, other_model, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    return SGD | {
        "task": "distill",
        "model": policy,
        "teacher_model": other_model,
        "data": data,
        "output_dir": tmp_path / "run",
    }


def formula(job, beta, texts_of):
    """`texts_of` gives a step's ids, each with the length of its prompt."""
    teacher = load(job["teacher_model"]).requires_grad_(False)

    def kl(first, second):
        return (first * (first / second).log()).sum(-1)

    def loss_of(model, step):
        words, losses = min(model.config.vocab_size, teacher.config.vocab_size), []
        for ids, start in texts_of(step):
            s, t = (
                (one(ids).logits[0, start - 1 : -1, :words] / job.get("temperature", 1)).softmax(-1)
                for one in (model, teacher)
            )
            mixture = beta * t + (1 - beta) * s
            losses.append({0: kl(t, s), 1: kl(s, t)}.get(beta, beta * kl(t, mixture) + (1 - beta) * kl(s, mixture)))
        return torch.cat(losses).mean()

    return loss_of


def given_texts(_):
    return [(ids_of(*row.values()), len(row["prompt"])) for row in ROWS]


@pytest.mark.parametrize(
    ("rows", "changes"), [(272, {"temperature": 2.0}), (258, {"beta": 0.3, "fast_path": False})], ids=str
)
def test_a_teacher_with_more_or_fewer_padding_rows_gives_the_formula(distill, tmp_path, rows, changes):
    teacher = tiny.write_model(
        tmp_path / "teacher", "qwen3", seed=2, vocab_size=rows, initializer_range=0.1, head_dim=8
    )
    job = distill | changes | {"teacher_model": teacher}
    onward.train(**job)
    assert_follows(job, formula(job, job.get("beta", 0), given_texts))


def test_on_policy_follows_the_reverse_divergence_on_its_samples_on_sharded_ranks(distill):
    job = distill | {"on_policy": True, "max_completion_length": 5, "temperature": 0.8, "parallel": "fsdp"}
    job |= {"micro_batch_tokens": 60}
    on_ranks(2, scenarios.train, job).expect(0)
    samples = list(map(json.loads, (job["output_dir"] / "completions.jsonl").read_text().splitlines()))

    def texts_of(step):
        own = [one for one in samples if one["step"] == step + 1]
        return [(torch.tensor([one["prompt_ids"] + one["completion_ids"]]), len(one["prompt_ids"])) for one in own]

    assert len(samples) == 2 * len(ROWS)
    assert_follows(job, formula(job, 1, texts_of))


def test_a_teacher_with_permuted_ids_is_refused(distill, tmp_path):
    teacher = shutil.copytree(distill["teacher_model"], tmp_path / "teacher")
    rules = json.loads((teacher / "tokenizer.json").read_text())
    vocabulary = rules["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (teacher / "tokenizer.json").write_text(json.dumps(rules))
    with pytest.raises(onward.InputError, match="tokenizers differ in 2 tokens, such as 'a'"):
        onward.train(**distill | {"teacher_model": teacher})


def test_the_teacher_is_in_the_plan_and_in_the_runs_identity(distill, tmp_path):
    job = distill | {"teacher_model": shutil.copytree(distill["teacher_model"], tmp_path / "teacher")}
    assert onward.train(**job, stop_at_step=1).status == "stopped"
    weights = sum(load(job[key]).num_parameters() for key in ("model", "teacher_model")) * 4
    plan = tiny.record(job["output_dir"])["plan"]
    assert plan["predicted"]["weights"] == pytest.approx(weights, rel=0.01)
    assert "cautious" not in plan["reasons"]["memory"]
    tiny.write_model(job["teacher_model"], seed=5)
    with pytest.raises(onward.InputError, match="teacher_model"):
        onward.train(**job)
