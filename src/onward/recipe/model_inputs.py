"""The model's config, tokenizer and chat template, as the settings name them. No weights are loaded."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onward.data.tokenizer import BYTES, load_tokenizer, names_a_tokenizer
from onward.models.files import ModelFiles, find_files
from onward.models.loading import Blueprint, load_config, quiet_transformers
from onward.settings.schema import Settings


@dataclass(frozen=True)
class ModelInputs:
    blueprint: Blueprint
    tokenizer: Any
    tokenizer_files: ModelFiles | None  # None for `bytes`
    template_files: ModelFiles | None  # where `chat_template` names another tokenizer

    @property
    def _files(self) -> dict[str, ModelFiles]:
        named = {"model": self.blueprint.files, "tokenizer": self.tokenizer_files, "chat_template": self.template_files}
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
            "model": self.blueprint.files.checksum(with_weights=with_weights),
            "tokenizer": self.tokenizer_files.tokenizer_checksum() if self.tokenizer_files else BYTES,
        }


def load_model_inputs(settings: Settings, commits: Mapping[str, str] | None = None) -> ModelInputs:
    """`commits` pins the Hub's `model`, `tokenizer` and `chat_template` to those of an earlier launch."""
    commits, with_code = commits or {}, settings.trust_remote_code
    files = find_files("model", settings.model, commits.get("model") or settings.model_revision, with_code=with_code)
    tokenizer_files: ModelFiles | None = None if settings.tokenizer == BYTES else files
    if settings.tokenizer not in (None, BYTES, settings.model):
        tokenizer_files = find_files("tokenizer", settings.tokenizer, commits.get("tokenizer"), with_code=with_code)
    template_files = None
    if settings.chat_template and names_a_tokenizer(settings.chat_template):
        pinned = commits.get("chat_template")
        template_files = find_files("chat_template", settings.chat_template, pinned, with_code=with_code)
    with quiet_transformers():
        config = load_config(files, settings.task, trust_remote_code=with_code)
        folder, template_folder = (one.folder if one else None for one in (tokenizer_files, template_files))
        tokenizer = load_tokenizer(settings, folder, template_folder)
    return ModelInputs(Blueprint(files, config, settings.task, with_code), tokenizer, tokenizer_files, template_files)
