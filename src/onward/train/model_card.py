"""The README.md of an exported model."""

import textwrap
from pathlib import Path

import yaml

from onward import __version__
from onward.checkpoint.log_history import read_history
from onward.checkpoint.manifest import Checkpoint
from onward.checkpoint.run_record import RunRecord
from onward.settings.schema import ResultSettings, keys_tagged
from onward.train.model_card_usage import Usage
from onward.usercode import Reference

_ALWAYS_SHOWN = ("optimizer", "lr_scheduler_type", "seed")
_FIGURES = ("loss", "accuracy", "accuracies", "_tokens")
_FIGURES_OF_REWARDS = ("reward", "completions/mean_length", "_tokens")  # its loss tells nothing


def model_card(record: RunRecord, checkpoint: Checkpoint, usage: Usage) -> str:
    """It may be published, so it names files without their folders."""
    settings, origins, is_adapter = record.settings, usage.origins, usage.is_adapter
    rewards = settings.get("reward_funcs")
    header = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": usage.inputs.model_spec.kind.pipeline_tag,
        "tags": ["onward"],
        **({"base_model": origins.model} if origins.commits.get("model") and not usage.settings.from_scratch else {}),
    }
    facts = {
        "from": origins.model if origins.commits.get("model") else Path(usage.base).name or usage.base,
        **({"revision": origins.commits.get("model")} if origins.commits.get("model") else {}),
        **({"continues the adapter": _earlier_adapter(usage)} if origins.adapter else {}),
        **({"adapter": "merged into the weights"} if usage.settings.lora_rank and not is_adapter else {}),
        "data": [_public_name(entry["path"]) for entry in settings["data"]],
        **({"loss_fn": Reference(settings["loss_fn"]).name} if settings["loss_fn"] else {}),
        **({"reward_funcs": [Reference(text).name for text in rewards]} if rewards else {}),
        "steps": checkpoint.step,
    }
    shown = _FIGURES_OF_REWARDS if rewards else _FIGURES
    for entry in read_history(checkpoint)["entries"]:
        figures = {key: value for key, value in entry["values"].items() if key.endswith(shown)}
        facts |= {key: round(value, 4) if isinstance(value, float) else value for key, value in figures.items()}
    chosen = {
        key: settings[key]
        for key, field in ResultSettings.model_fields.items()
        if key in settings
        and key not in keys_tagged("path")
        and (key in _ALWAYS_SHOWN or settings[key] not in (field.default, []))
    }
    sections = [
        f"---\n{yaml.safe_dump(header)}---\n",
        f"# {'A LoRA adapter' if is_adapter else 'A model'} trained with onward {__version__}\n",
        _as_code(usage.program()),
        *_serving(usage),
        "## Result\n",
        _as_code(yaml.safe_dump(facts, sort_keys=False)),
        "## Settings\n",
        _as_code(yaml.safe_dump(chosen, sort_keys=False)),
    ]
    return "\n".join(sections)


def _earlier_adapter(usage: Usage) -> str:
    name, run = str(usage.origins.adapter), usage.inputs.source.run
    if "adapter" in usage.origins.commits:
        return name
    return run.folder.name if run else Path(name).name


def _serving(usage: Usage) -> list[str]:
    """Servers such as vLLM load an adapter's LoRA matrices, and nothing else of it."""
    if not usage.is_adapter:
        return []
    if usage.origins.token_rows:
        more = "rows of the embeddings, for tokens that the base model has never learnt"
    elif any(".lora_" not in name for name in usage.origins.trained or ()):
        more = "weights that were trained whole"
    else:
        return []
    text = (
        f"Beside its LoRA matrices, this adapter holds {more}. peft loads them. For a server that loads only LoRA "
        "matrices, the adapter must be merged first:"
    )
    return ["## Serving\n", textwrap.fill(text, 120) + "\n", _as_code("onward export RUN --to FOLDER --merge\n")]


def _public_name(path: str) -> str:
    return path if path.startswith("hf:") else Path(path).name


def _as_code(text: str) -> str:
    """Indented rather than fenced: no name in the text can end the block."""
    return textwrap.indent(text, "    ")
