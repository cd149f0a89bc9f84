"""What lies beside the weights of a finished model: the tokenizer, the generation settings and the model's code."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from onward import atomic_io, compat, console
from onward.models.files import GENERATION_CONFIG, TOKENIZER_CONFIG, ModelFiles
from onward.models.loading import ModelSpec

PROCESSOR_FILES = ("processor_config.json", "*preprocessor_config.json", "audio_tokenizer_config.json")
# transformers writes only tokenizer.json, and converters such as llama.cpp's read these.
VOCABULARY_FILES = ("*.model", "vocab.json", "vocab.txt", "merges.txt", "added_tokens.json")
# Their readers would prefer them to a template or to tokens that the job has changed.
OVERRIDING_FILES = ("chat_template.json", "tekken.json")


def without_paths(document: Mapping[str, Any]) -> dict[str, Any]:
    """transformers notes in configs where their files were loaded from, and the folder may be published."""
    kept = {}
    for key, value in document.items():
        is_path = key.endswith(("_file", "_path", "_dir")) and isinstance(value, str) and os.path.isabs(value)
        if not is_path and key != "_name_or_path":
            kept[key] = without_paths(value) if isinstance(value, dict) else value
    return kept


def write_tokenizer(folder: Path, tokenizer: Any, changes: Mapping[str, Any]) -> None:
    tokenizer.save_pretrained(folder)
    path = folder / TOKENIZER_CONFIG
    config = without_paths(json.loads(path.read_bytes())) | dict(changes)
    path.write_text(json.dumps(config, indent=2, sort_keys=True, ensure_ascii=False) + "\n", encoding="utf-8")


def copy_files(folder: Path, files: ModelFiles, patterns: Sequence[str]) -> None:
    """Those that are not written yet, with any code that they name and that may run."""
    for path in sorted({path for pattern in patterns for path in files.folder.glob(pattern) if path.is_file()}):
        if not (folder / path.name).exists():
            shutil.copyfile(path, folder / path.name)
            copy_code(folder, files.code(path.name) if path.name.endswith("_config.json") else ())


def copy_code(folder: Path, modules: Sequence[Path]) -> None:
    for module in modules:
        shutil.copyfile(module, folder / module.name)


def generation_settings(model_spec: ModelSpec, *, from_scratch: bool) -> Any:
    """Those that the model came with."""
    adapter = model_spec.adapter
    files = adapter.files if adapter and adapter.files.generation_settings else model_spec.files
    if (own := files.generation_settings) and not from_scratch:
        try:
            return GenerationConfig.from_dict(dict(own))
        except (ValueError, TypeError) as error:
            console.warn(f"The {GENERATION_CONFIG} of {files.name} is not valid, and is left out: {error}")
    return GenerationConfig.from_model_config(model_spec.config)


def end_tokens(generation: Any) -> list[int]:
    ends = generation.eos_token_id
    return [ends] if isinstance(ends, int) else list(ends or ())


def stop_at(generation: Any, ends: Sequence[int]) -> None:
    """Also takes out what would keep the model from writing these tokens."""
    ends = list(dict.fromkeys(ends))
    generation.eos_token_id = ends[0] if len(ends) == 1 else ends or None
    generation.min_length = generation.min_new_tokens = None
    for key in ("suppress_tokens", "begin_suppress_tokens"):
        setattr(generation, key, [token for token in getattr(generation, key) or () if token not in ends] or None)
    generation.bad_words_ids = [ids for ids in generation.bad_words_ids or () if not set(ids) & set(ends)] or None


def write_generation_settings(folder: Path, generation: Any) -> None:
    compat.detach_from_model_config(generation)
    atomic_io.write_file(folder / GENERATION_CONFIG, [generation.to_json_string().encode()])
