"""The configs of LLaMA-Factory's second trainer, which it calls v1 and which does not build on Trainer."""

import re
from pathlib import Path

from onward.convert import adapters, llamafactory, sources, training
from onward.convert.conversion import UNUSED, Conversion
from onward.convert.llamafactory_data import NO_MEDIA, find_beside
from onward.convert.reading import read_old

_MEDIA_PART = re.compile(r'"type":\s*"(image|video|audio)_url"')


def convert(job: Conversion) -> None:
    if not job.has("train_dataset"):
        job.refuse("This config does not train. See `onward chat`, `onward eval` and `onward export`.")
        job.spare(UNUSED, *job.old)
        return
    training.model(job, "model")
    job.write("max_length", job.count("cutoff_len", 2048), "cutoff_len")
    for key, setting in (("train_dataset", "data"), ("eval_dataset", "eval_data")):
        if job.text(key):
            _datasets(job, setting, key)
    llamafactory.preferences(job)
    _adapter(job)
    _batch(job)
    training.length(job, "num_train_epochs", 3)
    _optimizer(job)
    job.write("precision", "bf16" if job.flag("bf16", True) else "fp32", "bf16")
    training.records(job)
    job.spare("Only for generating after the run.", "sample_backend", "max_new_tokens")


def _datasets(job: Conversion, setting: str, key: str) -> None:
    """The command chose between fine-tuning and DPO, so the data has to tell."""
    name = job.text(key)
    if job.has("pref_loss", "pref_beta"):
        job.write("task", "dpo", job.first("pref_loss", "pref_beta"))
    if not name.endswith((".yaml", ".yml")):
        sources.add_source(job, setting, {"path": name}, key)
        return
    listing = find_beside(job, Path(name))
    if listing is None:
        job.add_entry(setting, {"path": name}, key, todo="This list of datasets is missing. Give their paths.")
        return
    for label, info in read_old(listing).items():
        if not isinstance(info, dict) or info.get("weight", 1) != 1:
            job.refuse(f"{label} is repeated by a weight, or has no keys. onward's weights are shares of a mix.", key)
            continue
        if info.get("converter") == "pair" and "task" not in job.lines:
            job.write("task", "dpo", key, todo="The rows are pairs. For a reward model, write reward.")
        if info.get("size"):
            job.differs(f"size takes the first rows of {label}, and not a random draw.", key)
        is_local, path = info.get("source") == "local", str(info.get("path"))
        path = str(find_beside(job, Path(path)) or path) if is_local else path
        entry = {"path": path, "split": info.get("split")}
        if is_local and _MEDIA_PART.search(sources.start_of(Path(path))):
            job.refuse(f"{label} has media. {NO_MEDIA}", key)
        sources.add_source(job, setting, entry | {"max_samples": info.get("size")}, key, on_hub=not is_local)


def _adapter(job: Conversion) -> None:
    job.expand("peft_config")
    job.expand("quant_config")
    kind = job.text("peft_config.name")
    rank, dropout, earlier = (f"peft_config.{key}" for key in ("r", "lora_dropout", "adapter_name_or_path"))
    if kind == "lora" and job.has(earlier):
        adapters.continued(job, earlier, rank, dropout, *job.starting("peft_config."))
    elif kind == "lora":
        adapters.lora(job, rank, dropout, (8, 16, 0.05))
        llamafactory.named_targets(job, "peft_config.target_modules")
        adapters.whole_modules(job, "peft_config.modules_to_save")
    elif kind:
        llamafactory.refuse_method(job, kind, "peft_config.name")
        job.spare(UNUSED, *job.starting("peft_config."))
    job.spare("A lora_rank above 0 turns LoRA on.", "peft_config.name")
    if job.text("quant_config.name") in ("bnb", "auto"):
        bits = "quant_config.quantization_bit"
        adapters.quantized(job, job.count(bits, 4), bits, "quant_config.name")


def _batch(job: Conversion) -> None:
    packed = job.text("batching_strategy", "normal").startswith("dynamic")
    keys = ("micro_batch_size", "batching_strategy")
    if total := job.count("global_batch_size"):
        tokens = total * job.value_of("max_length")
        job.write("batch_tokens" if packed else "batch_size", tokens if packed else total, "global_batch_size", *keys)
    else:
        size, sharing = job.count("micro_batch_size", 1), job.count("cp_size", 1)
        training.batch(job, size, 1, *keys, "cp_size", packed=packed, sharing=sharing)


def _optimizer(job: Conversion) -> None:
    job.expand("optim_config")
    training.optimizer(job, "optim_config.name", 1e-4)
    job.copy_number("weight_decay", "optim_config.wd", 0.01)  # torch's default, since none is passed
    if job.value_of("optimizer") == "muon":
        job.differs("Muon keeps torch's momentum and iterations.", *job.starting("optim_config."))
    job.write("lr_scheduler_type", "constant")
    job.write("warmup_steps", 0)
