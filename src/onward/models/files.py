"""A model's or a tokenizer's files, in a folder or on the Hub. Only those that transformers reads count."""

import functools
import glob
import json
import pickle
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import is_offline_mode
from transformers.dynamic_module_utils import get_relative_imports
from transformers.modeling_utils import load_state_dict

from onward.checksums import checksum_of_files
from onward.errors import InputError
from onward.models import hub

CONFIG, TOKENIZER_CONFIG, GENERATION_CONFIG = "config.json", "tokenizer_config.json", "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"

_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.codes")
# transformers fetches these for every tokenizer, so a cache that it has filled holds them.
_EVERY_TOKENIZER = (
    *("tokenizer.json", TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
)
_VOCABULARIES = ("tokenizer.[0-9]*.json", "vocab.json", "vocab.txt", "merges.txt", "tekken.json", "*.model")
# In transformers' order of preference.
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_HUB_NAME = re.compile(r"[\w][\w.-]*(/[\w][\w.-]*)?")


@dataclass(frozen=True)
class ModelFiles:
    name: str  # a Hub name, or an absolute path
    folder: Path
    commit: str | None
    with_code: bool = False
    # Read at once, so that `final/` gets them though the model is moved while it trains.
    generation_settings: dict[str, Any] = field(init=False, compare=False)
    config: dict[str, Any] = field(init=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "generation_settings", self.read_json(GENERATION_CONFIG))
        object.__setattr__(self, "config", self.read_json(CONFIG))

    @property
    def is_adapter(self) -> bool:
        return (self.folder / ADAPTER_CONFIG).is_file() and not (self.folder / CONFIG).is_file()

    def weights(self) -> list[Path]:
        """Downloads them at the first call. Empty where the model has none."""
        return self._weights

    @functools.cached_property
    def _weights(self) -> list[Path]:
        if self.commit:
            self._download_weights(self.commit)
        return self.weights_in_folder()

    def _download_weights(self, commit: str) -> None:
        for name in self._weight_names():
            self._download([name], commit)
            if (self.folder / name).is_file():
                shards = self._shards(name)
                self._download(shards, commit)
                if all((self.folder / shard).is_file() for shard in shards):
                    return
                break
        hub.require_answer("model", self.name, commit)

    def _download(self, names: Sequence[str], commit: str) -> None:
        is_cached = all((self.folder / name).is_file() for name in names)
        download = hub.download_quietly if is_cached else hub.download
        download("model", self.name, commit, [*map(glob.escape, names), GENERATION_CONFIG])

    def has_weights_at_hand(self) -> bool:
        """Without a download."""
        try:
            return bool(self.weights_in_folder())
        except InputError:
            return False

    def weights_in_folder(self) -> list[Path]:
        for name in self._weight_names():
            if (self.folder / name).is_file():
                paths = [self.folder / shard for shard in self._shards(name)]
                if missing := [path.name for path in paths if not path.is_file()]:
                    raise InputError(f"{self.name} lacks {missing[0]}, which its index lists.", "Copy it again, whole.")
                return paths
        return []

    def _weight_names(self) -> Sequence[str]:
        if self.is_adapter:
            return _ADAPTER_WEIGHTS
        named = self.read_json(CONFIG).get("transformers_weights")
        return [named] if isinstance(named, str) else _WEIGHTS

    def _shards(self, name: str) -> list[str]:
        if not name.endswith(".index.json"):
            return [name]
        places = self.read_json(name).get("weight_map")
        if not places or not isinstance(places, dict):
            raise InputError(f"The {name} of {self.name} is damaged: it lists no weights.", "Copy it again.")
        return sorted(set(map(str, places.values())))

    @functools.cached_property
    def headers(self) -> dict[str, torch.Tensor]:
        """The stored weights' shapes and dtypes. They are kept, so that the model may be moved while it trains."""
        return self.read_headers(self.weights())

    def read_headers(self, paths: Iterable[Path]) -> dict[str, torch.Tensor]:
        headers: dict[str, torch.Tensor] = {}
        for path in paths:
            try:
                stored = load_state_dict(path, map_location="meta", weights_only=True)
                headers |= {key: value for key, value in stored.items() if isinstance(value, torch.Tensor)}
            except pickle.UnpicklingError:
                raise InputError(
                    f"The {path.name} of {self.name} is damaged, or holds objects that could run code when loaded.",
                    "Copy it again, or use a version of the model in safetensors files.",
                ) from None
            except Exception as error:  # safetensors, zip archives and torch each have errors of their own
                raise InputError(
                    f"Cannot read the weights of {self.name}, in {path.name}: {error!s:.300}", "Copy them again."
                ) from None
        return headers

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty where the file is missing or damaged, which transformers reports for the files that it needs."""
        try:
            document = json.loads((self.folder / name).read_bytes())
        except (OSError, ValueError):
            return {}
        return document if isinstance(document, dict) else {}

    def named_classes(self, config: str) -> list[str]:
        """The classes of its own that a config file names, as `module.Class` or `owner/repo--module.Class`."""
        named = self.read_json(config).get("auto_map") or []
        classes = []
        for entry in named.values() if isinstance(named, dict) else [named]:
            classes += entry if isinstance(entry, list) else [entry]
        return [name for name in classes if isinstance(name, str)]

    def code(self, config: str) -> list[Path]:
        """The modules that a config file names and those that they import, where they may run. Nothing is run here."""
        waiting = [name.partition(".")[0] for name in self.named_classes(config)] if self.with_code else []
        found = set()
        while waiting:
            path = self.folder / f"{waiting.pop()}.py"
            if path not in found and path.parent == self.folder and path.is_file():
                found.add(path)
                waiting += get_relative_imports(path)
        return sorted(found)

    def checksum(self, *, with_weights: bool) -> str:
        return checksum_of_files([self.folder / CONFIG, *self.code(CONFIG), *(self.weights() if with_weights else ())])

    def tokenizer_checksum(self) -> str:
        code = self.code(TOKENIZER_CONFIG)
        patterns = [*_EVERY_TOKENIZER, *_VOCABULARIES, *(["*.tiktoken"] if code else [])]
        paths = {path for pattern in patterns for path in self.folder.glob(pattern) if path.is_file()}
        return checksum_of_files([*sorted(paths), *code])


def find_files(
    key: str, name: str, revision: str | None = None, *, with_code: bool = False, with_tokenizer: bool = True
) -> ModelFiles:
    """All but the weights. `key` is the setting that gave the name."""
    path = Path(name).expanduser()
    if path.is_dir():
        return ModelFiles(str(path.absolute()), path.absolute(), None, with_code)
    if path.exists() or not _HUB_NAME.fullmatch(name):
        cause = "is a file" if path.exists() else "does not exist"
        raise InputError(f"{key}: {name} {cause}.", "Give a folder, or a Hub name such as HuggingFaceTB/SmolLM2-135M.")
    if not is_offline_mode():  # where the cache need only hold what transformers would have put there
        patterns = [*_SMALL_FILES, *(["*.py"] if with_code else [])]
        revision = hub.download_quietly(key, name, revision, patterns, ignored=["*/*"]).name
    folder = hub.download_quietly(key, name, revision, _EVERY_TOKENIZER if with_tokenizer else ())
    return ModelFiles(name, folder, folder.name, with_code)
