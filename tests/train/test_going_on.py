"""`model` as an adapter or a run's folder. peft and transformers say what the starting weights compute."""

import json
import shlex
import shutil

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import onward
from onward import InputError
from support import tiny

pytestmark = pytest.mark.usefixtures("no_report")
HELD_OUT = tiny.sum_rows(3, seed=1)


def loss_of(model):
    total = count = 0
    for row in HELD_OUT:
        prompt, answer = [*row["prompt"].encode(), 10], [*row["completion"].encode(), 256]
        labels = torch.tensor([[-100] * len(prompt) + answer])
        total += model.eval()(torch.tensor([prompt + answer]), labels=labels).loss.item() * len(answer)
        count += len(answer)
    return pytest.approx(total / count, rel=2e-5)


def load(folder, vocabulary=None):
    if not (folder / "adapter_config.json").exists():
        return AutoModelForCausalLM.from_pretrained(folder)
    base = json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]
    model = AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return PeftModel.from_pretrained(model, folder)


def write_adapter(base, folder, vocabulary=None, config=None, **options):
    """peft's own, with every trained weight moved far from where it began."""
    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(vocabulary, mean_resizing=False)
    options = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "down_proj"]} | options
    model = get_peft_model(model, config or LoraConfig(task_type="CAUSAL_LM", **options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def edit_config(adapter, **values):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.fixture
def job(job):
    return job | {"max_steps": 2, "warmup_steps": 0, "eval_data": HELD_OUT, "eval_steps": 2, "fast_path": False}


WHOLE = {"modules_to_save": ["lm_head", "embed_tokens"]}
CASES = {
    "grown": (
        {"use_rslora": True},
        {"lora_rank": 6, "lora_alpha": 5, "lora_target_modules": "v_proj", "fast_path": True},
    ),
    "dora in one block": (
        {"use_dora": True, "layers_to_transform": [1], "rank_pattern": {"q_proj": 2}},
        {"lora_rank": 4, "fast_path": True},
    ),
    "tied head merged": ({"target_modules": ["q_proj", "lm_head"]}, {}),
    "embedding grown": ({"target_modules": ["embed_tokens", "lm_head"]}, {"lora_rank": 6, "fast_path": "auto"}),
    "rows merged": ({"trainable_token_indices": [10, 256]}, {}),
    "rows continued": ({"trainable_token_indices": [10, 256]}, {"lora_rank": 4, "fast_path": "auto"}),
    "resized merged": (WHOLE | {"vocabulary": 264}, {}),
    "resized continued": (WHOLE | {"vocabulary": 264}, {"lora_rank": 4}),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("options", "settings"), CASES.values(), ids=CASES)
def test_training_starts_from_pefts_adapter_and_exports_what_it_trained(cli, job, tmp_path, options, settings):
    adapter, run = write_adapter(job["model"], tmp_path / "adapter", **options), tmp_path / "run"
    result = onward.train(**job | settings | {"model": adapter}, output_dir=run)
    first, last = tiny.losses(run, "eval_loss")
    assert first == loss_of(load(adapter, options.get("vocabulary"))) != loss_of(load(job["model"])).expected
    assert last != pytest.approx(first) and last == loss_of(load(result.final_dir, options.get("vocabulary")))
    assert (result.final_dir / "adapter_config.json").exists() == ("lora_rank" in settings)
    assert cli("export", run, "--to", tmp_path / "plain", *["--merge"] * ("lora_rank" in settings)).returncode == 0
    assert last == loss_of(load(tmp_path / "plain"))


@pytest.mark.parametrize("ranks", [(0, 2), (2, 2), (2, 0)], ids=str)
def test_a_run_goes_on_from_a_runs_folder_and_resumes_exactly(cli, job, tmp_path, monkeypatch, ranks, ends_the_same):
    shutil.copytree(job["model"], tmp_path / "base")
    monkeypatch.chdir(tmp_path)
    first = onward.train(**job | {"model": "base"}, lora_rank=ranks[0], output_dir="a")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    second = job | {"model": "../a", "lora_rank": ranks[1]}
    result = onward.train(**second, output_dir="b")
    assert tiny.losses("b", "eval_loss")[0] == pytest.approx(first.eval_loss, rel=1e-5)
    assert onward.train(**second, stop_at_step=1, output_dir="c").status == "stopped"
    onward.train(**second, output_dir="c")
    ends_the_same(tmp_path / "elsewhere/b", tmp_path / "elsewhere/c")
    monkeypatch.chdir(tmp_path if ranks[0] else tmp_path / "elsewhere")  # where the base's path was typed
    assert result.eval_loss == loss_of(load(tmp_path / "elsewhere/b/final"))
    monkeypatch.chdir("/")
    assert cli("export", tmp_path / "elsewhere/b", "--to", tmp_path / "again").returncode == 0
    for name in ("config.json", "adapter_config.json"):
        if (written := tmp_path / "elsewhere/b/final" / name).exists():
            assert (tmp_path / "again" / name).read_text() == written.read_text()


def test_a_classifiers_adapter_keeps_its_head_only_for_the_same_labels(classify_job, tmp_path):
    rows = [{"text": "abc"[number % 3] * (4 + number), "label": "zpq"[number % 3]} for number in range(9)]
    job = classify_job | {
        "data": rows,
        "eval_data": [{"text": "aab", "label": "z"}],
        "max_steps": 2,
        "precision": "fp32",
    }
    first = onward.train(**job, lora_rank=2, output_dir=tmp_path / "a")
    for rank in (0, 2):
        onward.train(**job | {"model": tmp_path / "a"}, lora_rank=rank, output_dir=tmp_path / str(rank))
        assert tiny.losses(tmp_path / str(rank), "eval_loss")[0] == pytest.approx(first.eval_loss, rel=1e-5)
        assert tiny.record(tmp_path / str(rank))["origins"]["new_weights"] == []
    other = onward.train(
        **classify_job | {"model": tmp_path / "a", "max_steps": 1}, lora_rank=2, output_dir=tmp_path / "b"
    )
    assert tiny.record(tmp_path / "b")["origins"]["new_weights"] == ["classifier.bias", "classifier.weight"]
    assert len(load_file(other.final_dir / "adapter_model.safetensors")["base_model.model.classifier.bias"]) == 2


def test_a_language_models_adapter_is_the_body_of_a_classifier(classify_job, tiny_model, tmp_path):
    adapter = write_adapter(tiny_model, tmp_path / "adapter")
    settings = classify_job | {"model": adapter, "max_steps": 1, "learning_rate": 0}
    body = AutoModelForSequenceClassification.from_pretrained(
        onward.train(**settings, output_dir=tmp_path / "run").final_dir
    )
    torch.testing.assert_close(body.model.state_dict(), load(adapter).merge_and_unload().model.state_dict())


def test_a_qlora_adapter_is_merged_into_the_weights_that_it_learnt_beside(job, tmp_path):
    model = tiny.write_model(tmp_path / "model", hidden_size=64, intermediate_size=128)
    first = onward.train(**job | {"model": model}, lora_rank=2, load_in_4bit=True, output_dir=tmp_path / "a")
    for name, settings in {"merged": {}, "continued": {"lora_rank": 2, "load_in_4bit": True}}.items():
        onward.train(**job | settings | {"model": tmp_path / "a"}, output_dir=tmp_path / name)
        assert tiny.losses(tmp_path / name, "eval_loss")[0] == pytest.approx(first.eval_loss, rel=2e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_is_merged_for_pure_bf16_too(job, tmp_path):
    adapter = write_adapter(job["model"], tmp_path / "adapter", modules_to_save=["lm_head"])
    settings = job | {"model": adapter, "precision": "pure_bf16", "learning_rate": 0, "max_steps": 1}
    trained = load(onward.train(**settings, output_dir=tmp_path / "run").final_dir)
    torch.testing.assert_close(
        trained.state_dict(), load(adapter).merge_and_unload().state_dict(), rtol=0.01, atol=0.005
    )


def test_a_changed_adapter_or_base_is_noticed(job, tmp_path):
    base = shutil.copytree(job["model"], tmp_path / "base")
    onward.train(**job | {"model": base}, lora_rank=2, output_dir=tmp_path / "a")
    copy = shutil.copytree(tmp_path / "a/final", tmp_path / "copy")
    onward.train(**job | {"model": copy}, stop_at_step=1, output_dir=tmp_path / "b")
    edit_config(copy, lora_alpha=1)
    with pytest.raises(InputError, match="model: was"):
        onward.train(**job | {"model": copy}, output_dir=tmp_path / "b")
    tiny.write_model(base, seed=1, attention_dropout=0.1, tie_word_embeddings=True)
    with pytest.raises(InputError, match="has changed since the adapter"):
        onward.train(**job | {"model": tmp_path / "a"}, output_dir=tmp_path / "c")


def test_an_adapter_that_cannot_be_used_is_refused(job, tmp_path):
    def refused(adapter, message, **settings):
        with pytest.raises(InputError, match=message):
            onward.train(**job | settings | {"model": adapter}, output_dir=tmp_path / "run")

    adapter = write_adapter(job["model"], tmp_path / "adapter")
    refused(adapter, "cannot hold the adapter .* of rank 4", lora_rank=2)
    refused(adapter, "would throw away", from_scratch=True)
    refused(write_adapter(job["model"], tmp_path / "ia3", config=IA3Config(task_type="CAUSAL_LM")), "of type IA3")
    for values, message in [
        ({"init_lora_weights": "pissa"}, "also changes its base"),
        ({"megatron_config": {"a": 1}}, "sets megatron_config"),
        ({"base_model_name_or_path": "./gone"}, "its base: ./gone does not exist"),
        ({"base_model_name_or_path": str(tiny.write_model(tmp_path / "wide", hidden_size=64))}, "does not fit"),
    ]:
        edit_config(shutil.copytree(adapter, tmp_path / "edited", dirs_exist_ok=True), **values)
        refused(tmp_path / "edited", message)
    weights = load_file(adapter / "adapter_model.safetensors")
    save_file(
        {key.replace(".layers.", ".h."): value for key, value in weights.items()}, adapter / "adapter_model.safetensors"
    )
    refused(adapter, "have no place in the model", lora_rank=4)


def test_only_a_complete_run_stands_for_a_model(job, tmp_path):
    onward.train(**job, stop_at_step=1, output_dir=tmp_path / "a")
    for model, message in (
        (tmp_path / "a", "is not complete"),
        (tmp_path / "a/checkpoints/step-00000001", "checkpoint"),
    ):
        with pytest.raises(InputError, match=f"(?s){message}.*onward export"):
            onward.train(**job | {"model": model}, output_dir=tmp_path / "b")
    onward.train(**job, output_dir=tmp_path / "a")
    with pytest.raises(InputError, match="would delete what it reads"):
        onward.train(**job | {"model": tmp_path / "a"}, output_dir=tmp_path / "a", overwrite_output_dir=True)


def test_a_finished_run_is_told_how_to_go_on_and_that_works(cli, job, tmp_path):
    del job["eval_data"]
    flags = tiny.flags(**job, from_scratch="true", output_dir=tmp_path / "my run")
    assert cli("train", *flags).returncode == 0
    before = tiny.record(tmp_path / "my run")
    other = tiny.write_rows(tmp_path / "other.jsonl", tiny.sum_rows(8, seed=2))
    for more in (
        ["--max-steps", 1, "--allow-changes", "max_steps"],
        ["--data", other, "--allow-changes", "data"],
        ["--max-steps", 3],
    ):
        refusal = cli("train", *flags, *more)
        assert refusal.returncode == 2 and tiny.record(tmp_path / "my run") == before
        advice = shlex.split(refusal.stderr.partition("start a new run: ")[2].splitlines()[0])
    assert cli("train", *flags, *advice, "--learning-rate", 0).returncode == 0
    torch.testing.assert_close(tiny.final_weights(tmp_path / "my run-2"), tiny.final_weights(tmp_path / "my run"))
