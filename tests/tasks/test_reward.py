"""A reward model against its formula, and as stock transformers loads it."""

import shutil
import textwrap

import numpy as np
import pytest
import torch
from torch.nn.functional import logsigmoid
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BertModel, LlamaForSequenceClassification

import onward
from onward.engine.examples import Example
from onward.models.fast.reward_model import FastRewardModel
from support import scenarios, tiny
from support.preferences import PAIRS, assert_follows, assert_follows_trl, ids_of
from support.ranks import on_ranks

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.mark.parametrize("changes", [{"fast_path": False}, {"micro_batch_tokens": 70}, {"parallel": "fsdp"}], ids=str)
def test_the_updates_follow_the_formula_and_trl(dpo, tmp_path, changes):
    model = AutoModelForSequenceClassification.from_pretrained(dpo["model"], num_labels=1, pad_token_id=257)
    model.save_pretrained(tmp_path / "start")
    AutoTokenizer.from_pretrained(dpo["model"]).save_pretrained(tmp_path / "start")
    rows = [row | ({"margin": n / 4} if n else {}) for n, row in enumerate(PAIRS)]
    job = dpo | {"task": "reward", "model": tmp_path / "start", "data": tiny.write_rows(tmp_path / "m.jsonl", rows)}
    job |= {"center_rewards_coefficient": 0.2, "micro_batch_tokens": 150} | changes
    if "parallel" in changes:
        on_ranks(2, scenarios.train, job, stop_at=(1, 1)).expect(75)
        on_ranks(2, scenarios.train, job).expect(0)
    else:
        onward.train(**job)
    if "fast_path" not in changes:
        last = tiny.history(job["output_dir"])[-1]
        assert last["computed_tokens"] <= last["total_tokens"] - 2 * sum(len(row["prompt"]) for row in rows)

    def loss_of(model, _):
        def of_row(row):
            chosen, rejected = (model(ids_of(row["prompt"], row[side])).logits[0, 0] for side in ("chosen", "rejected"))
            return -logsigmoid(chosen - rejected - row.get("margin", 0)) + 0.2 * (chosen + rejected) ** 2

        return torch.stack(list(map(of_row, rows))).mean()

    assert_follows(job, loss_of, model)
    if "micro_batch_tokens" in changes:
        start = AutoModelForSequenceClassification.from_pretrained(job["model"], attention_dropout=0.0)
        metrics = ("accuracy", "margin", "min_reward", "mean_reward", "max_reward")
        rows = [{"margin": 0.0} | row for row in rows]
        assert_follows_trl(job, "trl.Reward", rows, metrics, start, center_rewards_coefficient=0.2)


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma2", "gpt2", "gpt_neox"])
def test_the_fast_path_reads_a_score_where_transformers_does(model_type):
    config = tiny.tiny_config(model_type, num_labels=1, pad_token_id=257, head_dim=8, initializer_range=0.2)
    model = AutoModelForSequenceClassification.from_config(config, attn_implementation="eager").eval()
    documents = [[5, 6, 7, 8], [5, 257, 9, 257, 257], [257, 257], [3]]
    examples = [Example(np.array(ids), np.full(len(ids), -100), (len(ids),)) for ids in documents]
    scorer = FastRewardModel(model, 8)
    wanted = torch.cat([model(torch.tensor([ids])).logits for ids in documents])
    torch.testing.assert_close(scorer.logits(scorer.collate(examples))(slice(None)), wanted, rtol=1e-4, atol=1e-5)


def test_a_head_that_reads_another_token_is_refused_the_fast_path(dpo, monkeypatch):
    forward = LlamaForSequenceClassification.forward

    def on_the_first_token(model, input_ids, **_):
        return forward(model, input_ids[:, :1])

    monkeypatch.setattr(LlamaForSequenceClassification, "forward", on_the_first_token)
    with pytest.raises(onward.InputError, match="differs from stock transformers"):
        onward.train(**dpo | {"task": "reward", "fast_path": True})


def test_an_adapter_and_its_merge_score_chats_as_the_evaluation_did_where_pad_is_the_end(dpo, tmp_path, cli):
    base, run = shutil.copytree(dpo["model"], tmp_path / "base"), dpo["output_dir"]
    AutoTokenizer.from_pretrained(base, pad_token="<|endoftext|>").save_pretrained(base)
    (tmp_path / "t.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )

    def chat(prompt, reply):
        turns = zip(("user", "assistant") * 2, ("Hi", "Hello", prompt, reply), strict=True)
        return [{"role": role, "content": content} for role, content in turns]

    rows = [{side: chat(row["prompt"], row[side]) for side in ("chosen", "rejected")} for row in PAIRS]
    job = {"task": "reward", "model": base, "lora_rank": 2, "chat_template": tmp_path / "t.jinja"}
    onward.train(**dpo | job | {"data": rows[:3], "eval_data": rows[3:]})
    last = tiny.history(run)[-1]

    assert cli("export", run, "--to", tmp_path / "merged", "--merge").returncode == 0
    merged = AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged")
    tokenizer, chats = (
        AutoTokenizer.from_pretrained(tmp_path / "merged"),
        [one for row in rows[3:] for one in row.values()],
    )
    scores = merged(**tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")).logits.detach()
    assert scores.shape == (4, 1) and len(set(scores[:, 0].tolist())) == 4
    assert float(scores.mean()) == pytest.approx(last["eval_mean_reward"], abs=1e-5)
    assert float((scores[::2] - scores[1::2]).mean()) == pytest.approx(last["eval_margin"], abs=1e-5)

    assert onward.evaluate(run, rows[3:])["loss"] == pytest.approx(last["eval_loss"], abs=1e-5)
    given = onward.generate(run, data=[{"messages": one} for one in chats])
    assert [one["score"] for one in given] == pytest.approx(scores[:, 0].tolist(), abs=1e-5)

    card = (run / "final" / "README.md").read_text()
    program, names = textwrap.dedent(card[card.index("    import") : card.index("## ")]), {}
    exec(program.replace('folder = "."', f"folder = {str(run / 'final')!r}"), names)
    assert names["score"] == pytest.approx(merged(torch.tensor([names["ids"]])).logits.item(), abs=1e-5)


def test_an_encoder_trains_on_padded_rows_and_says_why(dpo, tmp_path):
    config = tiny.tiny_config("bert", pad_token_id=257)
    BertModel(config).save_pretrained(tmp_path / "encoder")
    AutoTokenizer.from_pretrained(dpo["model"]).save_pretrained(tmp_path / "encoder")
    run = onward.train(**dpo | {"task": "reward", "model": tmp_path / "encoder"})
    assert run.status == "complete"
    assert "not one linear layer on its last token" in tiny.record(run.output_dir)["plan"]["reasons"]["fast_path"]
