"""Tokens on disk, mapped into memory. An entry is a folder, and counts only once its manifest is in place."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel

from onward import console, signals
from onward.data.counts import Tally
from onward.errors import InputError
from onward.store.checksums import checksum_of_files, new_checksum

_MANIFEST = "manifest.json"
_POLL_SECONDS = 0.2
_KEY_PATTERN = "[0-9a-f]" * 32


class _Manifest(BaseModel):
    token_type: str
    checksums: dict[str, str]
    tally: Tally


@dataclass(frozen=True)
class CachedTokens:
    """Documents end to end. `labels` has one for each token, or one for each document, or is empty for plain text."""

    tokens: NDArray[Any]
    ends: NDArray[np.int64]
    labels: NDArray[np.int32]
    tally: Tally
    fingerprint: str


def _types(token_type: str) -> dict[str, str]:
    return {"tokens": token_type, "ends": "<i8", "labels": "<i4"}


class Writer:
    def __init__(self, folder: Path, token_type: str) -> None:
        self._folder = folder
        self._types = _types(token_type)
        self._checksums = {name: new_checksum() for name in self._types}
        self.token_count = 0

    def write(self, tokens: NDArray[Any], ends: ArrayLike, labels: ArrayLike = ()) -> None:
        """`ends` count from the start of these tokens; the last document may go on in the next call."""
        arrays = {"tokens": tokens, "ends": np.asarray(ends, dtype=np.int64) + self.token_count, "labels": labels}
        for name, values in arrays.items():
            content = np.asarray(values, dtype=self._types[name]).tobytes()
            with (self._folder / f"{name}.bin").open("ab") as file:
                file.write(content)
            self._checksums[name].update(content)
        self.token_count += len(tokens)

    def commit(self, tally: Tally) -> None:
        """Without fsync: what a power cut spoils fails its checksum, and is built again."""
        self.write(np.empty(0), ())
        checksums = {name: checksum.hexdigest() for name, checksum in self._checksums.items()}
        manifest = _Manifest(token_type=self._types["tokens"], checksums=checksums, tally=tally)
        content = manifest.model_dump_json().encode()
        unfinished = self._folder / f"{_MANIFEST}.partial"
        unfinished.write_bytes(content)
        unfinished.replace(self._folder / _MANIFEST)


def cache_folder() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("ONWARD_CACHE") or Path(user_cache, "onward")).expanduser() / "tokens"


def cached_tokens(key: str, vocab_size: int, build: Callable[[Writer], Tally]) -> CachedTokens:
    """The entry for `key`. Of several processes that find none, one builds it and the others wait."""
    folder = cache_folder() / key
    with contextlib.suppress(OSError, ValueError):  # the second look, under the lock, tells absent from damaged
        return _open(folder)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(folder.parent)
        with _waiting_for(_lock_of(folder)):
            if (folder / _MANIFEST).exists():
                try:
                    return _open(folder)
                except (OSError, ValueError):
                    console.warn(f"The token cache in {folder} is damaged. Building it again.")
            _build(folder, "<u2" if vocab_size <= 2**16 else "<u4", build)
            return _open(folder, verify=False)
    except OSError as error:
        raise InputError(
            f"Cannot write the token cache in {folder.parent}: {error.strerror or error}.",
            "Set ONWARD_CACHE to a folder that you can write, with room for about the size of the data.",
        ) from None


def _build(folder: Path, token_type: str, build: Callable[[Writer], Tally]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        writer = Writer(folder, token_type)
        writer.commit(build(writer))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _open(folder: Path, *, verify: bool = True) -> CachedTokens:
    manifest = _Manifest.model_validate_json((folder / _MANIFEST).read_bytes())
    if manifest.token_type not in ("<u2", "<u4"):
        raise ValueError("unknown type of token")
    arrays: dict[str, Any] = {}
    for name, dtype in _types(manifest.token_type).items():
        path = folder / f"{name}.bin"
        if verify and checksum_of_files([path]) != manifest.checksums.get(name):
            raise ValueError(f"{path} fails its checksum")
        arrays[name] = np.asarray(np.memmap(path, dtype, mode="r")) if path.stat().st_size else np.empty(0, dtype)
    fingerprint = new_checksum(" ".join(manifest.checksums.values()).encode()).hexdigest()
    return CachedTokens(**arrays, tally=manifest.tally, fingerprint=fingerprint)


def _lock_of(folder: Path) -> FileLock:
    # A lock's file cannot be deleted safely, so entries share a fixed set of them.
    return FileLock(folder.parent / "locks" / folder.name[:2])


@contextlib.contextmanager
def _waiting_for(lock: FileLock) -> Iterator[None]:
    announced = False
    while True:
        try:
            lock.acquire(timeout=_POLL_SECONDS)
            break
        except Timeout:
            signals.leave_if_stopped()
            if not announced:
                console.note("Waiting for another process that is building the token cache.")
                announced = True
    try:
        yield
    finally:
        lock.release()


def _remove_abandoned(root: Path) -> None:
    """What a killed build left: a folder with no manifest, whose lock nobody holds."""
    for folder in root.glob(_KEY_PATTERN):
        if not (folder / _MANIFEST).exists():
            with contextlib.suppress(Timeout), _lock_of(folder).acquire(timeout=0):
                if not (folder / _MANIFEST).exists():
                    shutil.rmtree(folder, ignore_errors=True)
