"""The model's config, tokenizer and chat template, as the settings name them. No weights are loaded."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onward.data.tokenizer import BYTES, load_tokenizer, names_a_tokenizer
from onward.models.files import ModelFiles, find_files
from onward.models.loading import ModelSpec, load_config, quiet_transformers, refuse_embedded_adapter
from onward.settings.schema import Settings
from onward.tasks import TASKS


@dataclass(frozen=True)
class ModelInputs:
    model_spec: ModelSpec
    tokenizer: Any
    tokenizer_files: ModelFiles | None  # None for `bytes`
    template_files: ModelFiles | None  # where `chat_template` names another tokenizer

    @property
    def _files(self) -> dict[str, ModelFiles]:
        named = {
            "model": self.model_spec.files,
            "tokenizer": self.tokenizer_files,
            "chat_template": self.template_files,
        }
        return {key: files for key, files in named.items() if files}

    @property
    def commits(self) -> dict[str, str]:
        """Of what came from the Hub, by the key of its setting."""
        return {key: files.commit for key, files in self._files.items() if files.commit}

    @property
    def folders(self) -> dict[str, Path]:
        """Those that the job reads, by the key of their setting."""
        return {key: files.folder for key, files in self._files.items()}

    def model_fingerprints(self, *, with_weights: bool) -> dict[str, str]:
        """Reads the weights' files through, and so downloads them."""
        return {
            "model": self.model_spec.files.checksum(with_weights=with_weights),
            "tokenizer": self.tokenizer_files.tokenizer_checksum() if self.tokenizer_files else BYTES,
        }


def find_model_files(settings: Settings, commits: Mapping[str, str]) -> dict[str, ModelFiles]:
    """By the key of their setting. None of their code is run."""
    find = functools.partial(find_files, with_code=settings.trust_remote_code)
    has_own_tokenizer = settings.tokenizer in (None, settings.model)
    revision = commits.get("model") or settings.model_revision
    found = {"model": find("model", settings.model, revision, with_tokenizer=has_own_tokenizer)}
    if has_own_tokenizer:
        found["tokenizer"] = found["model"]
    elif settings.tokenizer and settings.tokenizer != BYTES:
        found["tokenizer"] = find("tokenizer", settings.tokenizer, commits.get("tokenizer"))
    if settings.chat_template and names_a_tokenizer(settings.chat_template):
        found["chat_template"] = find("chat_template", settings.chat_template, commits.get("chat_template"))
    return found


def load_model_inputs(settings: Settings, commits: Mapping[str, str] | None = None) -> ModelInputs:
    """`commits` pins the Hub's `model`, `tokenizer` and `chat_template` to those of an earlier launch."""
    found, kind = find_model_files(settings, commits or {}), TASKS[settings.task].model_kind
    files, tokenizer_files, template_files = found["model"], found.get("tokenizer"), found.get("chat_template")
    with quiet_transformers():
        config = load_config(files, kind, trust_remote_code=settings.trust_remote_code)
        if not settings.from_scratch:
            refuse_embedded_adapter(files)
        folder, template_folder = (one.folder if one else None for one in (tokenizer_files, template_files))
        tokenizer = load_tokenizer(settings, folder, template_folder)
    model_spec = ModelSpec(files, config, kind, settings.trust_remote_code)
    return ModelInputs(model_spec, tokenizer, tokenizer_files, template_files)
