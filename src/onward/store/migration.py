"""Older formats of a run, as the present one. No other code knows that they existed."""

import contextlib
import json
from pathlib import Path
from typing import Any

from onward.logs.writers import FORMAT_VERSION

# Format 1 did not say which settings the user gave, so one that has its default of that time counts as left out.
# fmt: off
_FORMAT_1_DEFAULTS = {
    "trust_remote_code": False, "from_scratch": False, "task": "lm", "eval_data": [], "eval_fraction": 0.0,
    "train_on": "responses", "max_length": 2048, "batch_size": 16, "num_train_epochs": 1.0, "optimizer": "adamw",
    "weight_decay": 0.0, "adam_beta1": 0.9, "adam_beta2": 0.999, "adam_epsilon": 1e-8, "max_grad_norm": 1.0,
    "lr_scheduler_type": "cosine", "warmup_steps": 0.03, "decay_steps": 0.1, "min_lr_ratio": 0.0,
    "gradient_method": "bp", "directions": 1, "zo_epsilon": 1e-3, "precision": "auto", "lora_rank": 0,
    "lora_dropout": 0.0, "lora_target_modules": [], "lora_modules_to_save": [], "load_in_4bit": False, "seed": 42,
}
# fmt: on
_FORMAT_1_TOKEN_RULES = 2
_CHECKSUM_OF_NOTHING = "99aa06d3014798d86001c324468d497f"


def migrate(document: dict[str, Any], folder: Path) -> dict[str, Any]:
    """`document` is the `run.json` of `folder`, which is a run or one of its checkpoints."""
    if document["format_version"] == 1 and "origins" in document.get("plan", {}):  # not so for one's own loop
        _from_format_1(document, folder)
    return document | {"format_version": FORMAT_VERSION}


def _from_format_1(document: dict[str, Any], folder: Path) -> None:
    settings, origins = document["settings"], document["plan"].pop("origins")
    settings |= {"system_prompt": None, "chat_template_kwargs": None, "prompt_separator": None}
    settings["greater_is_better"] = not settings["metric_for_best_model"].endswith("loss")

    commits = {key: origins.pop(f"{key}_commit") for key in ("model", "tokenizer")}
    learning_rate = 1e-3 if settings["from_scratch"] else 2e-4 if settings["lora_rank"] else 2e-5
    defaults = _FORMAT_1_DEFAULTS | {"learning_rate": learning_rate, "lora_alpha": 2.0 * settings["lora_rank"]}
    document["origins"] = origins | {
        "commits": {key: commit for key, commit in commits.items() if commit},
        "trained": _optimized_parameters(folder),
        "defaulted": [key for key, value in settings.items() if value is None or value == defaults.get(key)],
        "token_rules": _FORMAT_1_TOKEN_RULES,
    }
    if document["status"] == "complete":
        document["final"] = {"step": document["step"], "files": dict.fromkeys(_final_files(document, folder / "final"))}


def _optimized_parameters(checkpoint: Path) -> list[str] | None:
    try:
        state = json.loads((checkpoint / "state-00000.json").read_bytes())
        groups = [group for name in ("optimizer", "muon") if name in state for group in state[name]["param_groups"]]
    except (FileNotFoundError, ValueError):  # the folder is a run's, or the checkpoint is damaged
        return None
    return [name.removeprefix("model.") for group in groups for name in group["params"]]


def _final_files(document: dict[str, Any], final: Path) -> list[str]:
    """Those that format 1 wrote for such a run."""
    settings = document["settings"]
    names = ["README.md", "generation_config.json" if settings["task"] == "lm" else "labels.json"]
    if settings["lora_rank"]:
        names += ["adapter_config.json", "adapter_model.safetensors"]
    elif shards := _json_or_empty(final / "model.safetensors.index.json").get("weight_map"):
        names += ["config.json", "model.safetensors.index.json", *shards.values()]
    else:
        names += ["config.json", "model.safetensors"]
    if document["fingerprints"]["tokenizer"] != _CHECKSUM_OF_NOTHING:
        names.append("tokenizer_config.json")
        if _json_or_empty(final / "tokenizer_config.json").get("backend") == "tokenizers":
            names.append("tokenizer.json")
    if settings["chat_template"] or (final / "chat_template.jinja").exists():
        names.append("chat_template.jinja")
    return names


def _json_or_empty(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def unexpanded_folder(folder: Path) -> Path | None:
    """Format 1 took the `~` of `output_dir: ~/runs/a` for a folder's name, and a stopped run may still lie there."""
    if not folder.is_relative_to(Path.home()):
        return None
    literal = Path("~", folder.relative_to(Path.home()))
    return literal.absolute() if (literal / "run.json").is_file() and not (folder / "run.json").exists() else None
