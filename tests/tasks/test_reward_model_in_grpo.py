"""A reward model as a reward of GRPO, against stock transformers on the samples that the run wrote down."""

import shutil

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import onward
from onward.planner.plan import make_plan
from onward.recipe.inputs import load_inputs
from onward.settings.load import load_settings
from support import tiny
from support.grpo import samples_of
from support.preferences import PAIRS

pytestmark = pytest.mark.usefixtures("no_report")

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}> {{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant> {% endif %}"
)
CHATS = [{"prompt": [{"role": "user", "content": text}]} for text in ("Hi", "What is the time?")]


@pytest.fixture
def grpo(policy, tmp_path):
    return {
        "task": "grpo",
        "model": policy,
        "data": tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Hi "}, {"prompt": "What is the time? "}]),
        "reward_funcs": tiny.write_reward_model(tmp_path / "judge"),
        "num_generations": 3,
        "max_completion_length": 5,
        "max_steps": 2,
        "precision": "fp32",
        "output_dir": tmp_path / "grpo",
    }


def test_plain_rows_get_the_stock_scores_of_what_fits_its_positions(grpo, tmp_path, capsys):
    folder = tiny.write_reward_model(tmp_path / "short", "gpt2", max_position_embeddings=22)
    job = grpo | {"reward_funcs": [folder, lambda completions: [1] * len(completions)], "reward_weights": [2, 1]}
    result = onward.train(**job)
    model, cuts = AutoModelForSequenceClassification.from_pretrained(folder), []
    for sample in samples_of(job["output_dir"]):
        ids = [*(sample["prompt"] + sample["completion"]).encode(), 256]
        assert sample["reward"] == pytest.approx(2 * model(torch.tensor([ids[-22:]])).logits.item() + 1, abs=1e-5)
        cuts.append(len(ids) > 22)
    assert tiny.losses(job["output_dir"], "rewards/short/clipped_ratio")[0] == sum(cuts[:6]) / 6 == 0.5
    assert capsys.readouterr().err.count("does not see the start of") == 1
    assert result.reward == pytest.approx(sum(sample["reward"] for sample in samples_of(job["output_dir"])[6:]) / 6)


def test_a_run_with_an_adapter_scores_chats_in_its_own_template(grpo, dpo, other_model, tmp_path, cli):
    (tmp_path / "t.jinja").write_text(TEMPLATE)
    changes = {"task": "reward", "model": other_model, "lora_rank": 2, "chat_template": tmp_path / "t.jinja"}
    onward.train(**dpo | changes | {"data": PAIRS, "system_prompt": "Judge."})
    job = grpo | {"data": CHATS, "chat_template": "chatml", "reward_funcs": dpo["output_dir"], "max_steps": 1}
    onward.train(**job)

    assert cli("export", dpo["output_dir"], "--to", tmp_path / "merged", "--merge").returncode == 0
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "merged")
    for sample in samples_of(job["output_dir"]):
        reply = {"role": "assistant", "content": sample["completion"]}
        chat = [{"role": "system", "content": "Judge."}, *sample["prompt"], reply]
        wanted = model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item()
        assert sample["rewards"] == {"run": pytest.approx(wanted, abs=1e-4)}


def test_it_may_move_within_a_run_and_may_not_change(grpo, tmp_path):
    onward.train(**grpo)
    moved = shutil.move(grpo["reward_funcs"], tmp_path / "moved")
    assert onward.train(**grpo | {"reward_funcs": moved}).status == "complete"
    tiny.write_reward_model(grpo["reward_funcs"], seed=5)
    with pytest.raises(onward.InputError, match="--allow-changes reward_funcs"):
        onward.train(**grpo)


def test_the_plan_counts_its_weights(grpo):
    def weights(reward):
        return make_plan(load_inputs(load_settings(None, grpo | {"reward_funcs": reward})), 1).predicted["weights"]

    model = AutoModelForSequenceClassification.from_pretrained(grpo["reward_funcs"])
    assert weights(grpo["reward_funcs"]) - weights("contains") == 4 * model.num_parameters()


def test_what_can_give_no_reward_is_refused_before_any_weights_load(grpo, tmp_path, monkeypatch):
    monkeypatch.setattr("onward.models.loading.ModelSpec.pretrained", None)
    for changes, message in [
        ({"reward_funcs": grpo["model"]}, "has no head"),
        ({"reward_funcs": tiny.write_reward_model(tmp_path / "two", num_labels=2)}, "has 2 outputs"),
        ({"reward_funcs": tmp_path / "nothing"}, "reward_funcs: .*nothing does not exist"),
        ({"reward_funcs": "judge"}, "write ./judge"),
        ({"reward_funcs": AutoModelForSequenceClassification.from_pretrained(tmp_path / "two")}, "give its folder"),
        ({"data": CHATS, "chat_template": "chatml"}, "judge cannot read .* no chat template"),
    ]:
        with pytest.raises(onward.OnwardError, match=message):
            onward.train(**grpo | changes)


def test_a_score_that_is_no_number_names_the_row(grpo):
    model = AutoModelForSequenceClassification.from_pretrained(grpo["reward_funcs"])
    model.score.weight.data[0, 0] = torch.nan
    model.save_pretrained(grpo["reward_funcs"])
    with pytest.raises(onward.OnwardError, match=r"judge gave nan for prompts.jsonl, line \d"):
        onward.train(**grpo)
