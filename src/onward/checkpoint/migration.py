"""Converts older formats of a run to the present one. No other code knows that they existed."""

import contextlib
import glob
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onward.checksums import checksum_of_files, new_checksum
from onward.logs.writers import FORMAT_VERSION
from onward.settings.schema import RoundingSettings

if TYPE_CHECKING:
    from onward.checkpoint.run_record import LaunchRecord, RunRecord

# The settings that older runs do not have, with the values that those runs trained with.
_ADDED_SETTINGS: dict[str, Any] = {
    "offload_activations": "auto",
    "tiled_mlp": "auto",
    "share_prefixes": "auto",
    "callbacks": [],
    "freeze": [],
    "use_dora": False,
    "use_rslora": False,
    "weight_decay_exclude": [],
    "added_tokens": [],
    "chat_template_kwargs": None,
    "lora_trainable_tokens": [],  # their origins have no token rows, and so none train
    "early_stopping_patience": None,
    "load_best_model_at_end": False,
    "loss_fn": None,
    "prompt_separator": None,
    **dict.fromkeys(("loss_type", "beta", "max_completion_length", "temperature", "epsilon_high", "reward_timeout")),
    "eval_metrics": [],
    "reward_funcs": [],
    "reward_weights": [],
    **dict.fromkeys(("ref_model", "teacher_model")),
    **dict.fromkeys(("label_smoothing", "sft_weight", "center_rewards_coefficient"), 0.0),
    **dict.fromkeys(("desirable_weight", "undesirable_weight"), 1.0),
    "simpo_gamma": 0.5,
    "on_policy": False,
    "top_p": 1.0,
    "top_k": 0,
    "epsilon": 0.2,
    "num_generations": 8,
    "num_iterations": 1,
    "scale_rewards": "group",
    "mask_truncated_completions": False,
    "system_prompt": None,
    "remote_dir": None,
    "remote_timeout": "5m",
}
# The same for the fields of a plan's `RuntimeConfig`.
_ADDED_CHOICES: dict[str, Any] = {
    "share_prefixes": False,
    "carried_prefix_tokens": 0,
    "offload_activations": False,
    "tiled_mlp": False,
    "compile_update": False,
}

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
TABLE_MARK = ", table "  # in the fingerprint of a dataset, before the part that format 1 did not have
_FORMAT_1_TOKEN_RULES = 2
_FORMAT_1_TOKENIZER_FILES = ("tokenizer*", "vocab*", "merges*", "*_tokens*.json", "tekken.json", "*.model", "*.jinja")
_FORMAT_1_DATA_FILE = re.compile(
    r"(?!((readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json)$)"
    r".+\.(jsonl|ndjson|json|csv|tsv|parquet|txt|text|md)(\.(gz|zst|zstd))?",
    re.IGNORECASE,
)


def migrate(document: dict[str, Any], folder: Path) -> dict[str, Any]:
    """`document` is the `run.json` of `folder`, which is a run or one of its checkpoints."""
    if document["format_version"] == 1 and "origins" in document.get("plan", {}):  # a custom loop has no origins
        _from_format_1(document, folder)
    if document.get("origins"):
        _add_later_settings(document)
    return document | {"format_version": FORMAT_VERSION}


def _add_later_settings(document: dict[str, Any]) -> None:
    missing = {key: value for key, value in _ADDED_SETTINGS.items() if key not in document["settings"]}
    document["settings"] |= missing
    document["origins"]["defaulted"] += missing
    for entry in (*document["settings"]["data"], *document["settings"]["eval_data"]):
        entry.setdefault("token_weight", None)
    plan = document["plan"]
    plan["rounding"] = _ADDED_CHOICES | plan["rounding"]
    plan["made_for"] |= {key: value for key, value in missing.items() if key in RoundingSettings.model_fields}


def _from_format_1(document: dict[str, Any], folder: Path) -> None:
    settings, origins = document["settings"], document["plan"].pop("origins")
    settings["greater_is_better"] = not settings["metric_for_best_model"].endswith("loss")
    if settings["task"] == "lm":
        settings["metric_for_best_model"] = _token_accuracy_renamed(settings["metric_for_best_model"])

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
    """The files that format 1 wrote in `final/` for such a run."""
    settings = document["settings"]
    names = ["README.md", "generation_config.json" if settings["task"] == "lm" else "labels.json"]
    if settings["lora_rank"]:
        names += ["adapter_config.json", "adapter_model.safetensors"]
    elif shards := _json_or_empty(final / "model.safetensors.index.json").get("weight_map"):
        names += ["config.json", "model.safetensors.index.json", *shards.values()]
    else:
        names += ["config.json", "model.safetensors"]
    if document["fingerprints"]["tokenizer"] != new_checksum().hexdigest():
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


def migrate_log(history: dict[str, Any], checkpoint: Path) -> dict[str, Any]:
    """Format 1 kept every entry in each checkpoint, and had one name for the accuracy of tokens and of classes."""
    record = _json_or_empty(checkpoint / "run.json")
    if record.get("format_version") != 1:
        return history
    if "origins" in record["plan"] and record["settings"]["task"] == "lm":
        for entry in history["entries"]:
            entry["values"] = {_token_accuracy_renamed(key): value for key, value in entry["values"].items()}
    return history | {"earlier": {"bytes": 0}}


def _token_accuracy_renamed(key: str) -> str:
    return re.sub("accuracy$", "mean_token_accuracy", key)


def restated_metric(record: "RunRecord", name: str) -> str:
    """The command that began a run of format 1 may name its best metric as it was then called."""
    began_as_format_1 = bool(record.starts) and _is_format_1(record.starts[0])
    renamed = _token_accuracy_renamed(name)
    return renamed if began_as_format_1 and renamed == record.settings["metric_for_best_model"] else name


def migrate_state(trees: dict[str, Any], version: int) -> dict[str, Any]:
    """Format 1 read from the log whether the loss of a half-done step of `onward train` was finite so far."""
    if version == 1 and set(trees.get("scaler", ())) == {"fp16_scale", "good_steps", "faults"}:
        sums = [total for key, (total, _) in trees["log"]["step"].items() if key.startswith("loss\t")]
        trees["scaler"]["loss_is_finite"] = all(isinstance(total, int | float) for total in sums)
    return trees


def restated_fingerprints(
    record: "RunRecord", present: Mapping[str, str], folders: Mapping[str, Path], run_folder: Path
) -> dict[str, Any]:
    """The stored fingerprints, with the `present` value wherever the same files only have a new checksum.

    Format 1 took more files, or other ones, for a part of the model, the tokenizer or the data. `folders` has the
    first two. This only recognises a run's files: nothing is read from them in the old way.
    """
    restated = dict(record.fingerprints)
    if record.origins is None or record.origins.token_rules != _FORMAT_1_TOKEN_RULES:
        return restated
    for key in ("model", "tokenizer", "data", "eval_data"):
        if key in restated and key in present and restated[key] != present[key]:
            with contextlib.suppress(OSError, KeyError):
                if restated[key] == _format_1_checksum(key, record.settings, folders, run_folder):
                    restated[key] = present[key]
    return restated


def restated_dataset(record: "RunRecord", present: str) -> dict[str, Any]:
    """The fingerprints of a custom loop. Format 1 did not read the rows of a `datasets.Dataset`."""
    is_same = record.fingerprints.get("data") == present.partition(TABLE_MARK)[0]
    return record.fingerprints | ({"data": present} if is_same and _is_format_1(record.starts[-1]) else {})


def _is_format_1(launch: "LaunchRecord") -> bool:
    return "onward_source" not in launch.environment


def _format_1_checksum(key: str, settings: dict[str, Any], folders: Mapping[str, Path], run_folder: Path) -> str:
    if key == "tokenizer":
        paths = {path for pattern in _FORMAT_1_TOKENIZER_FILES for path in folders[key].glob(pattern)}
        return checksum_of_files(sorted(path for path in paths if path.is_file()))
    if key == "model":
        weights = [] if settings["from_scratch"] else _format_1_weights(folders[key])
        return checksum_of_files([folders[key] / "config.json", *weights])
    entries = [_format_1_data_files(entry["path"], run_folder) for entry in settings[key]]
    return _combined([_combined([checksum_of_files([path]) for path in paths]) for paths in entries])


def _format_1_weights(folder: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if shards := _json_or_empty(folder / f"{name}.index.json").get("weight_map"):
            return [folder / shard for shard in sorted(set(shards.values()))]
        if (folder / name).is_file():
            return [folder / name]
    return []


def _format_1_data_files(pattern: str, run_folder: Path) -> list[Path]:
    path = os.path.expanduser(pattern)
    if os.path.isfile(path):
        return [Path(path)]
    matches = [path] if os.path.isdir(path) else glob.glob(path, recursive=True)
    names = set(matches).union(*(glob.glob(os.path.join(glob.escape(one), "**"), recursive=True) for one in matches))
    found = sorted({Path(name) for name in names if os.path.isfile(name)})
    files = [file for file in found if _FORMAT_1_DATA_FILE.fullmatch(file.name)]
    return [file for file in files if not file.resolve().is_relative_to(run_folder.resolve())]  # it came afterwards


def _combined(checksums: list[str]) -> str:
    return new_checksum("\x00".join(checksums).encode()).hexdigest()
