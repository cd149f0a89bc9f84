"""A reward model against its formula, and as stock transformers loads it."""

import shutil
import textwrap

import pytest
import torch
from torch.nn.functional import logsigmoid
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import onward
from support import tiny
from support.preferences import PAIRS, assert_follows, ids_of

pytestmark = pytest.mark.usefixtures("no_report")


def test_the_updates_follow_the_formula(dpo, tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(dpo["model"], num_labels=1, pad_token_id=257)
    model.save_pretrained(tmp_path / "start")
    AutoTokenizer.from_pretrained(dpo["model"]).save_pretrained(tmp_path / "start")
    rows = [row | ({"margin": n / 4} if n else {}) for n, row in enumerate(PAIRS)]
    job = dpo | {"task": "reward", "model": tmp_path / "start", "data": tiny.write_rows(tmp_path / "m.jsonl", rows)}
    job |= {"center_rewards_coefficient": 0.2, "micro_batch_tokens": 250}
    onward.train(**job)

    def loss_of(model, _):
        def of_row(row):
            chosen, rejected = (model(ids_of(row["prompt"], row[side])).logits[0, 0] for side in ("chosen", "rejected"))
            return -logsigmoid(chosen - rejected - row.get("margin", 0)) + 0.2 * (chosen + rejected) ** 2

        return torch.stack(list(map(of_row, rows))).mean()

    assert_follows(job, loss_of, model)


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
