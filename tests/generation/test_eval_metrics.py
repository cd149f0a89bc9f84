"""Replies to held-out rows during training."""

import json
import os
import signal

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import onward
from onward.logs.replies import read_replies
from support import scenarios, tiny
from support.ranks import on_ranks

ROWS = [{"question": f"say {word}", "answer": word, "n": len(word)} for word in ("a", "bb", "ccc", "a a", "bbbb")]
METRICS = """
def length(completion_ids, n, **_):
    return [len(ids) - size for ids, size in zip(completion_ids, n)]
"""


@pytest.fixture
def asking(job, tmp_path):
    (tmp_path / "metrics.py").write_text(METRICS)
    held_out = tiny.write_rows(tmp_path / "held.jsonl", ROWS)
    metrics = f"exact_match,{tmp_path / 'metrics.py'}:length"
    return job | {"eval_data": held_out, "eval_steps": 4, "eval_metrics": metrics, "max_completion_length": 6}


def stock_replies(folder):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    prompts = [tokenizer.encode(row["question"] + "\n") for row in ROWS]
    return [model.generate(torch.tensor([ids]), max_new_tokens=6)[0, len(ids) :].tolist() for ids in prompts], tokenizer


def weights_of(run):
    return {name: entry for name, entry in tiny.last_state(run).items() if name.startswith("tensors")}


def test_the_figures_are_those_of_stock_replies_and_no_bit_of_the_run_changes(asking, job, tmp_path, no_report):
    trained = [{**row, "question": row["question"] + " "} for row in ROWS] * 5
    change = {"data": tiny.write_rows(tmp_path / "words.jsonl", trained), "max_steps": 20, "eval_steps": 10}
    onward.train(**asking | change, output_dir=tmp_path / "a")
    onward.train(**job | change, eval_data=asking["eval_data"], output_dir=tmp_path / "b")
    assert weights_of(tmp_path / "a") == weights_of(tmp_path / "b")

    replies, tokenizer = stock_replies(tmp_path / "a" / "final")
    texts, last = tokenizer.batch_decode(replies, skip_special_tokens=True), tiny.history(tmp_path / "a")[-1]
    assert (
        last["eval_exact_match"]
        == sum(text.strip() == row["answer"] for text, row in zip(texts, ROWS, strict=True)) / 5
    )
    assert last["eval_finished"] == sum(reply[-1] == 256 for reply in replies) / 5 > 0
    assert last["eval_length"] == sum(len(reply) - row["n"] for reply, row in zip(replies, ROWS, strict=True)) / 5
    assert [reply.completion for reply in read_replies(tmp_path / "a", 20)] == texts
    assert [reply.answer for reply in read_replies(tmp_path / "a", 0)] == [row["answer"] for row in ROWS]


def test_a_stop_while_decoding_resumes_exactly(asking, tmp_path, ends_the_same, no_report, monkeypatch):
    from onward.generation import decoder

    onward.train(**asking, output_dir=tmp_path / "a")
    draw, calls = decoder.draw, iter(range(1000))

    def draw_and_stop(*arguments):
        if next(calls) == 8:
            os.kill(os.getpid(), signal.SIGTERM)
        return draw(*arguments)

    monkeypatch.setattr(decoder, "draw", draw_and_stop)
    assert onward.train(**asking, output_dir=tmp_path / "b").status == "stopped"
    assert tiny.losses(tmp_path / "b", "eval_finished") == tiny.losses(tmp_path / "a", "eval_finished")[:1]
    onward.train(**asking, output_dir=tmp_path / "b")
    ends_the_same(tmp_path / "b", tmp_path / "a")


def test_metrics_may_be_added_to_a_stopped_run_that_holds_out_a_fraction(job, tmp_path, no_report, cli):
    job |= {"eval_fraction": 0.2, "output_dir": tmp_path / "run"}
    assert cli("train", *tiny.flags(**job, stop_at_step=7)).returncode == 75
    done = cli("train", *tiny.flags(**job, eval_metrics="number"))
    assert "bit for bit" in done.stderr and "eval_number" in tiny.history(tmp_path / "run")[-1]


@pytest.mark.parametrize(("parallel", "lockstep"), [("ddp", False), ("fsdp", False), ("fsdp", True)])
def test_several_ranks_write_the_stock_replies(asking, tmp_path, parallel, lockstep):
    job = asking | {"parallel": parallel, "max_steps": 3, "eval_steps": 2, "output_dir": tmp_path / "run"}
    ended = on_ranks(2, scenarios.train_in_lockstep if lockstep else scenarios.train, job).expect(0)
    assert ("which is slow" in ended.output) == lockstep
    replies, tokenizer = stock_replies(tmp_path / "run" / "final")
    found = [reply.completion for reply in read_replies(tmp_path / "run", 3)]
    assert found == tokenizer.batch_decode(replies, skip_special_tokens=True)


def test_a_logged_metric_cannot_pass_for_the_loss(asking, tmp_path, no_report):
    def noisy(completions, log_metric, **_):
        log_metric("loss", 100.0)
        return [0.0] * len(completions)

    with pytest.raises(onward.OnwardError, match="gave log_metric loss, which onward logs already"):
        onward.train(**asking | {"eval_metrics": noisy}, output_dir=tmp_path / "run")


def test_a_metric_cannot_take_the_name_of_the_tasks_own_figure(asking, tmp_path):
    def reward(completions, **_):
        return [0.0] * len(completions)

    job = asking | {"task": "grpo", "data": asking["eval_data"], "eval_data": None, "eval_fraction": 0.2}
    with pytest.raises(onward.InputError, match="two figures would be named reward"):
        onward.train(**job | {"eval_metrics": reward}, reward_funcs=reward, output_dir=tmp_path / "run")


def test_a_prompt_past_the_last_position_is_left_out(tmp_path, cli, no_report):
    def chat(*turns):
        return {"messages": [{"role": ("user", "assistant")[at % 2], "content": turn} for at, turn in enumerate(turns)]}

    job = {
        "model": tiny.write_model(tmp_path / "model", "gpt2", max_position_embeddings=128),
        "data": tiny.write_rows(tmp_path / "chats.jsonl", [chat("a", "b"), chat("c", "d")]),
        "eval_data": tiny.write_rows(tmp_path / "held.jsonl", [chat("e", "f"), chat("g", "h", "i" * 60, "j")]),
        "chat_template": "chatml",
        "eval_metrics": "exact_match",
    }
    done = cli("train", *tiny.flags(**job, max_steps=1, max_completion_length=2, output_dir=tmp_path / "run"))
    assert done.returncode == 0 and "leaves out 1 row" in done.stderr, done.stderr


def test_the_plan_counts_the_cache_and_refuses_one_that_cannot_fit(asking, cli):
    def plan(length):
        return cli("plan", *tiny.flags(**asking | {"max_completion_length": length}, memory_budget="1GiB"), "--json")

    assert json.loads(plan(100_000).stdout)["breakdown"]["generation"] > 5 * 100_000 * 256
    refused = plan(10_000_000)
    assert refused.returncode == 2 and "Lower max_completion_length" in refused.stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"eval_data": None}, "Give eval_data or eval_fraction"),
        ({"eval_metrics": "json"}, "none has an answer in JSON"),
        ({"eval_metrics": None}, "max_completion_length has no effect"),
    ],
)
def test_metrics_that_cannot_be_had_are_refused(asking, tmp_path, cli, change, message):
    settings = {key: value for key, value in (asking | change).items() if value}
    refused = cli("train", *tiny.flags(**settings, output_dir=tmp_path / "run"))
    assert refused.returncode == 2 and message in refused.stderr
