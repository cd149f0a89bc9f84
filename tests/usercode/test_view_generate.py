"""A callback's `view.generate`."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import onward
from support import PROJECT, scenarios, tiny
from support.ranks import on_ranks, torchrun_variables
from support.users_code import PROMPTS

pytestmark = pytest.mark.usefixtures("no_report")
ASKER = f"{PROJECT}/tests/support/users_code.py:Asker"


@pytest.fixture
def job(job):
    return job | {"max_steps": 3, "device": "cpu", "prompt_separator": " "}


def said(run, step, rank=0):
    return json.loads((run / f"said-{step}-{rank}.json").read_text())


def stock_replies(run):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(run / "final"), AutoTokenizer.from_pretrained(run / "final")
    prompts = [tokenizer.encode(f"{prompt} ") for prompt in PROMPTS]
    replies = [model.generate(torch.tensor([ids]), max_new_tokens=4)[0, len(ids) :] for ids in prompts]
    return [tokenizer.decode(reply, skip_special_tokens=True) for reply in replies]


def train_on_two(job, *, scenario=scenarios.train, **variables):
    return on_ranks(2, scenario, job, variables=lambda *at: torchrun_variables(*at) | variables)


def same_weights(one, other):
    torch.testing.assert_close(tiny.final_weights(one), tiny.final_weights(other), rtol=0, atol=0)


def test_it_gives_the_stock_replies_draws_the_same_after_a_resume_and_changes_no_bit(job, tmp_path):
    plain, whole, stopped = (tmp_path / name for name in "abc")
    onward.train(**job, output_dir=plain)
    onward.train(**job, callbacks=ASKER, output_dir=whole)
    same_weights(plain, whole)
    assert said(whole, 3)[0] == stock_replies(whole)
    for _ in range(2):
        onward.train(**job, callbacks=ASKER, stop_at_step=1, output_dir=stopped)
    assert [said(stopped, step) for step in (1, 2, 3)] == [said(whole, step) for step in (1, 2, 3)]


def test_the_draws_follow_the_runs_seed(job, tmp_path):
    drawn = []

    class Drawer:
        def on_step_end(self, view):
            drawn.extend(view.generate("1+2=", temperature=2.0, seed=seed) for seed in (None, 7, 42))

    onward.train(
        **job | {"max_steps": 1}, seed=7, max_completion_length=16, callbacks=Drawer, output_dir=tmp_path / "a"
    )
    assert drawn[0] == drawn[1] != drawn[2]


def test_under_ddp_one_rank_may_ask_alone(job, tmp_path):
    run = tmp_path / "run"
    train_on_two(job | {"parallel": "ddp", "callbacks": ASKER, "output_dir": run}, ASKING="1").expect(0)
    assert said(run, 3, rank=1)[0] == stock_replies(run)


def test_under_fsdp_all_ranks_ask_and_one_alone_is_told_so(job, tmp_path):
    plain, gathered, lockstep = (tmp_path / name for name in "abc")
    job |= {"parallel": "fsdp"}
    train_on_two(job | {"output_dir": plain}).expect(0)
    job |= {"callbacks": ASKER}
    alone = train_on_two(job | {"output_dir": gathered}, ASKING="0").expect(1)
    assert "parted ways" in alone.output and tiny.checkpoint_names(gathered) == ["step-00000001"]
    assert "slow" not in train_on_two(job | {"output_dir": gathered}).expect(0).output
    slowly = train_on_two(job | {"output_dir": lockstep}, scenario=scenarios.train_in_lockstep).expect(0)
    assert slowly.output.count("which is slow") == 1
    for run in (gathered, lockstep):
        same_weights(plain, run)
        assert said(run, 3, rank=0) == said(run, 3, rank=1)
        assert said(run, 3)[0] == stock_replies(plain)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("1+2=", {"max_new_tokens": 3}, "does not take max_new_tokens"),
        ("1+2=", {"top_p": 0.9}, "no effect at a temperature of 0"),
        ("1+2=", {"max_completion_length": 10**10}, "memory_budget leaves"),
        ({"prompt": "1+2="}, {}, "cannot take a dict"),
    ],
)
def test_a_call_that_cannot_be_served_names_the_users_line(job, tmp_path, prompts, options, message):
    class Wrong:
        def on_step_end(self, view):
            view.generate(prompts, **options)

    with pytest.raises(onward.OnwardError, match=f"{message}.*\n  at .*test_view_generate.py, line"):
        onward.train(**job, callbacks=Wrong, output_dir=tmp_path / "run")
