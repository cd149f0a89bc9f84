"""The README.md of an exported model."""

import json
from pathlib import Path

import yaml

from onward import __version__
from onward.core.saver import LOG_HISTORY
from onward.settings.schema import ResultSettings
from onward.store.checkpoints import Checkpoint
from onward.store.record import RunRecord

_PLACES = ("model", "tokenizer", "data", "eval_data", "chat_template", "resume_from_checkpoint")
_ALWAYS_SHOWN = ("optimizer", "lr_scheduler_type", "seed")
_FIGURES = ("loss", "accuracy", "_tokens")


def model_card(record: RunRecord, checkpoint: Checkpoint, *, is_adapter: bool) -> str:
    """It may be published, so it names files without their folders."""
    settings, origins = record.settings, record.origins
    assert origins is not None
    is_lm = settings["task"] == "lm"
    header = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation" if is_lm else "text-classification",
        "tags": ["onward"],
        **({"base_model": origins.model} if origins.commits.get("model") and not settings["from_scratch"] else {}),
    }
    facts = {
        "from": origins.model if origins.commits.get("model") else Path(origins.model).name,
        **({"revision": origins.commits.get("model")} if origins.commits.get("model") else {}),
        **({"adapter": "merged into the weights"} if settings["lora_rank"] and not is_adapter else {}),
        "data": [_public_name(entry["path"]) for entry in settings["data"]],
        "steps": checkpoint.step,
    }
    for entry in checkpoint.read_json(LOG_HISTORY)["entries"]:
        figures = {key: value for key, value in entry["values"].items() if key.endswith(_FIGURES)}
        facts |= {key: round(value, 4) if isinstance(value, float) else value for key, value in figures.items()}
    chosen = {
        key: settings[key]
        for key, field in ResultSettings.model_fields.items()
        if key in _ALWAYS_SHOWN or (key not in _PLACES and settings[key] not in (field.default, []))
    }
    loader = f"Auto{'Peft' if is_adapter else ''}ModelFor{'CausalLM' if is_lm else 'SequenceClassification'}"
    labels = f", id2label=dict(enumerate({json.dumps(origins.labels)}))" if is_adapter and not is_lm else ""
    usage = (
        f"from {header['library_name']} import {loader}\nfrom transformers import AutoTokenizer\n\n"
        'folder = "."  # where this file is\n'
        f"model = {loader}.from_pretrained(folder{labels})\ntokenizer = AutoTokenizer.from_pretrained(folder)\n"
    )
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n# {'A LoRA adapter' if is_adapter else 'A model'} trained with onward "
        f"{__version__}\n\n{_as_code(usage)}\n## Result\n\n{_as_code(yaml.safe_dump(facts, sort_keys=False))}\n"
        f"## Settings\n\n{_as_code(yaml.safe_dump(chosen, sort_keys=False))}"
    )


def _public_name(path: str) -> str:
    return path if path.startswith("hf:") else Path(path).name


def _as_code(text: str) -> str:
    """Indented rather than fenced: no name in the text can end the block."""
    return "".join(f"    {line}\n" for line in text.splitlines())
