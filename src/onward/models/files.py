"""Finds a model's or a tokenizer's files, in a folder or on the Hub."""

import contextlib
import json
import re
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.utils.tqdm import disable_progress_bars

from onward.errors import InputError
from onward.store.checksums import checksum_of_files

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_TOKENIZER_FILES = ("tokenizer*", "vocab*", "merges*", "*_tokens*.json", "tekken.json", "*.model", "*.jinja")
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_HUB_NAME = re.compile(r"[\w][\w.-]*(/[\w][\w.-]*)?")


@dataclass(frozen=True)
class ModelFiles:
    name: str  # a Hub name, or an absolute path
    folder: Path
    commit: str | None

    def weights(self) -> list[Path]:
        """Downloads them at the first call. Empty where the model has none."""
        for name in _WEIGHT_FILES:
            if (index := self.folder / f"{name}.index.json").is_file():
                shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
                paths = {shard: self._fetch(shard) for shard in shards}
                if missing := [shard for shard, path in paths.items() if path is None]:
                    raise InputError(f"{self.name} lacks {missing[0]}, which its index lists.", "Copy it again, whole.")
                return list(filter(None, paths.values()))
            if path := self._fetch(name):
                return [path]
        return []

    def _fetch(self, name: str) -> Path | None:
        if (self.folder / name).is_file():
            return self.folder / name
        if self.commit is None:
            return None
        try:
            return Path(hub.hf_hub_download(self.name, name, revision=self.commit))
        except hub.errors.RemoteEntryNotFoundError:
            return None
        except (OSError, hub.errors.EntryNotFoundError) as error:
            raise _unreachable("model", self.name, error) from None

    def checksum(self, *, with_weights: bool) -> str:
        return checksum_of_files([self.folder / "config.json", *(self.weights() if with_weights else ())])

    def tokenizer_checksum(self) -> str:
        paths = {path for pattern in _TOKENIZER_FILES for path in self.folder.glob(pattern) if path.is_file()}
        return checksum_of_files(sorted(paths))


def find_files(key: str, name: str, revision: str | None = None, *, with_code: bool = False) -> ModelFiles:
    """All but the weights. `key` is the setting that gave the name."""
    path = Path(name).expanduser()
    if path.is_dir():
        return ModelFiles(str(path.absolute()), path.absolute(), None)
    if path.exists() or not _HUB_NAME.fullmatch(name):
        cause = "is a file" if path.exists() else "does not exist"
        raise InputError(f"{key}: {name} {cause}.", "Give a folder, or a Hub name such as HuggingFaceTB/SmolLM2-135M.")
    patterns = [*_SMALL_FILES, *(["*.py"] if with_code else [])]

    def snapshot(*, offline: bool) -> ModelFiles:
        with disable_progress_bars():
            folder = hub.snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"], local_files_only=offline
            )
        return ModelFiles(name, Path(folder), Path(folder).name)

    if revision and re.fullmatch("[0-9a-f]{40}", revision):  # a commit never changes, so a resume needs no network
        with contextlib.suppress(OSError, hub.errors.EntryNotFoundError):
            if any((found := snapshot(offline=True)).folder.glob("tokenizer*")):
                return found
    try:
        return snapshot(offline=False)
    except (OSError, ValueError, hub.errors.EntryNotFoundError) as error:
        raise _unreachable(key, name, error) from None


def _unreachable(key: str, name: str, error: Exception) -> InputError:
    detail = str(error).strip().splitlines()[0][:200]
    return InputError(
        f"{key}: {name} is no local folder, and the Hub did not give it ({detail}).",
        "Check the name, the revision and the network. For a gated or private model, run `hf auth login` first.",
    )
