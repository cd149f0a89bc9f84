"""GRPO against its formula on stock transformers, from the samples that the run wrote down."""

import json
import os
import shutil
import signal
import statistics

import pytest

import onward
from onward.generation import decoder
from onward.train.trainer import Trainer
from onward.usercode import UserCodeError
from support import tiny
from support.grpo import GROUP, LIMIT, ROWS, assert_follows_the_formula, samples_of, with_reward


@pytest.mark.parametrize(
    "changes",
    [
        {"mask_truncated_completions": True},
        {"loss_type": "grpo", "beta": 0.3, "fast_path": False, "micro_batch_tokens": 2000},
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
    if changes.get("beta"):  # at a temperature other than 1, the reference too starts as the policy
        assert log[0]["kl"] < 1e-8 < log[-1]["kl"]
    else:
        learnt = [sample for sample in samples if sample["advantage"] and sample["finished"]]
        assert log[-1]["supervised_tokens"] == sum(len(sample["completion_ids"]) for sample in learnt)


def test_another_reference_follows_the_formula(grpo, other_model, tmp_path, no_report):
    job = grpo | {"beta": 0.3, "ref_model": other_model, "max_steps": 1}
    onward.train(**job, output_dir=tmp_path)
    assert_follows_the_formula(job, tmp_path)
    assert tiny.losses(tmp_path, "kl")[0] > 0.01


def test_a_reply_that_nothing_scored_is_outside_the_mean_and_the_deviation(grpo, tmp_path, no_report):
    result = onward.train(**with_reward(grpo, "fixed") | {"max_steps": 1}, output_dir=tmp_path)
    advantage = 0.5 / (0.5**0.5 + 1e-4)
    assert [one["advantage"] for one in samples_of(tmp_path)] == pytest.approx([advantage, -advantage, 0, 0] * 3)
    assert (result.reward, result.eval_reward) == (-1.5, None)


def test_the_models_own_generation_settings_change_no_sample(grpo, tmp_path, no_report):
    model = shutil.copytree(grpo["model"], tmp_path / "model")
    others = {"eos_token_id": 256, "do_sample": False, "repetition_penalty": 5.0, "suppress_tokens": list(range(99))}
    (model / "generation_config.json").write_text(json.dumps(others))
    assert json.loads((grpo["model"] / "generation_config.json").read_text())["top_k"] == 1
    for name, folder in (("a", grpo["model"]), ("b", model)):
        onward.train(**grpo | {"model": folder, "max_steps": 1}, output_dir=tmp_path / name)
    assert samples_of(tmp_path / "a") == samples_of(tmp_path / "b")


def test_a_step_whose_replies_are_all_masked_changes_nothing(grpo, tmp_path, no_report):
    job = grpo | {"mask_truncated_completions": True, "max_completion_length": 1, "batch_size": 1, "max_steps": 6}
    job |= {"beta": 0.1}
    onward.train(**job, output_dir=tmp_path)
    assert 1 in tiny.losses(tmp_path, "completions/clipped_ratio")
    assert not any(entry.get("skipped_steps") for entry in tiny.history(tmp_path))
    assert_follows_the_formula(job, tmp_path)


def test_no_reward_that_is_in_a_checkpoint_is_computed_again(grpo, tmp_path, no_report, monkeypatch):
    job = with_reward(grpo, "noted") | {"num_iterations": 2, "output_dir": tmp_path / "run"}
    monkeypatch.setenv("NOTES", str(tmp_path / "notes"))
    accumulate = Trainer.accumulate

    def signalling(trainer, micro):
        os.kill(os.getpid(), signal.SIGTERM)
        accumulate(trainer, micro)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "accumulate", signalling)
        assert onward.train(**job | {"micro_batch_tokens": 75}).step == 0
    assert onward.train(**job | {"micro_batch_tokens": 75}, stop_at_step=3).status == "stopped"
    onward.train(**job | {"micro_batch_tokens": 75})
    assert (tmp_path / "notes").read_text().split() == ["0", "2"]


def test_the_plans_work_counts_every_sample_with_its_longest_reply(grpo, cli):
    plan = json.loads(cli("plan", *tiny.flags(**grpo, num_iterations=2), "--json").stdout)
    assert plan["tokens"] == 4 * GROUP * sum(len(row["prompt"] + "\n") + LIMIT for row in ROWS)
    assert "samples no replies" in plan["checked"]["memory"]


def test_stops_and_faults_anywhere_end_on_the_same_bits(grpo, tmp_path, no_report, monkeypatch, ends_the_same):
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
