"""Tokens on disk, mapped into memory, for their owner alone.

An entry is built in a folder of its own and then renamed into place, its manifest last. It is never changed or removed
after that, so nothing rests on the lock, which only saves several processes from doing the same work.
"""

import contextlib
import errno
import itertools
import json
import os
import socket
import stat
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from filelock import FileLock, Timeout
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel

from onward import console, signals
from onward.checksums import checksum_of_files, new_checksum
from onward.data.counts import Tally
from onward.errors import InputError, TemporaryError

_MANIFEST = "manifest.json"
_BUILDER = "builder.json"
_ENTRY_FILES = ("tokens.bin", "ends.bin", "labels.bin", "columns.bin", "column_ends.bin", _MANIFEST)
_BUILDING = "building-"
_LOCKS = "locks"
_POLL_SECONDS = 0.2
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, 524)  # the last is the kernel's ENOTSUPP, from Cray's DVS


class _Manifest(BaseModel):
    token_dtype: str
    has_columns: bool
    checksums: dict[str, str]
    tally: Tally


class _BuildOwner(BaseModel):
    """Shows that onward made an unfinished folder, and which process is building in it."""

    machine: str
    process: int

    def is_gone(self) -> bool:
        """A process on another machine cannot be checked, so it counts as alive."""
        return self.machine == _this_machine() and not psutil.pid_exists(self.process)


def _this_machine() -> str:
    """Containers may share a host's name, and number their processes apart."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text().strip(), os.readlink("/proc/self/ns/pid")]
    return " ".join(parts)


class TokenChunk(NamedTuple):
    """Tokens to add to an entry. Its last document may go on in the next chunk."""

    tokens: NDArray[Any]
    ends: ArrayLike  # counted from the start of these tokens
    labels: ArrayLike = ()
    columns: Sequence[bytes] = ()  # a JSON object for each example, in an entry that keeps them


@dataclass(frozen=True)
class CachedTokens:
    """Documents end to end. `labels` has one for each token, or one for each document, or is empty for plain text."""

    tally: Tally
    fingerprint: str
    token_fingerprint: str  # without the columns
    tokens: NDArray[Any]
    ends: NDArray[np.int64]
    labels: NDArray[np.int32]
    columns: NDArray[np.uint8] | None = None  # JSON objects end to end, if the rows' other columns are kept
    column_ends: NDArray[np.int64] | None = None

    def extras(self, index: int) -> dict[str, Any]:
        """The other columns of the row that gave this example, or nothing if they are not kept."""
        if self.columns is None or self.column_ends is None:
            return {}
        start = self.column_ends[index - 1] if index else 0
        return dict(json.loads(self.columns[start : self.column_ends[index]].tobytes()))


def _array_dtypes(token_dtype: str, has_columns: bool) -> dict[str, str]:
    dtypes = {"tokens": token_dtype, "ends": "<i8", "labels": "<i4"}
    if has_columns:
        dtypes |= {"columns": "u1", "column_ends": "<i8"}
    return dtypes


def _append(path: Path, content: bytes) -> None:
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)


class Writer:
    """Builds one entry in an unfinished folder."""

    def __init__(self, folder: Path, key: str, vocab_size: int, has_columns: bool) -> None:
        self._folder, self._key, self._has_columns = folder, key, has_columns
        self._dtypes = _array_dtypes("<u2" if vocab_size <= 2**16 else "<u4", has_columns)
        self._checksums = {name: new_checksum() for name in self._dtypes}
        self._column_bytes = 0
        self.token_count = 0

    def write(self, chunk: TokenChunk) -> None:
        column_lengths = np.array([len(one) for one in chunk.columns], dtype=np.int64)
        arrays = {
            "tokens": chunk.tokens,
            "ends": self.token_count + np.asarray(chunk.ends, dtype=np.int64),
            "labels": chunk.labels,
            "columns": np.frombuffer(b"".join(chunk.columns), dtype=np.uint8),
            "column_ends": self._column_bytes + np.cumsum(column_lengths),
        }
        for name, dtype in self._dtypes.items():
            content = np.asarray(arrays[name], dtype=dtype).tobytes()
            _append(self._folder / f"{name}.bin", content)
            self._checksums[name].update(content)
        self.token_count += len(chunk.tokens)
        self._column_bytes += int(column_lengths.sum())

    def commit(self, tally: Tally) -> CachedTokens:
        """Publish the entry. It needs no fsync: what a power cut spoils fails its checksum, and is built again."""
        self.write(TokenChunk(np.empty(0), ()))  # so that the files exist even if no row gave a token
        manifest = _Manifest(
            token_dtype=self._dtypes["tokens"],
            has_columns=self._has_columns,
            checksums={name: checksum.hexdigest() for name, checksum in self._checksums.items()},
            tally=tally,
        )
        _append(self._folder / _MANIFEST, manifest.model_dump_json().encode())
        root = self._folder.parent
        # A lock may hold on one machine only, so another machine may have finished first.
        if found := _find(root, self._key, set()):
            return found
        folder = _publish(self._folder, root, self._key)
        try:
            return _open(folder)
        except ValueError:
            raise TemporaryError(
                f"The token cache in {folder} does not read back as it was written.",
                "Run the same command again. If that fails too, set ONWARD_CACHE to a folder on another disk.",
            ) from None


def cache_folder() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("ONWARD_CACHE") or Path(user_cache, "onward")).expanduser() / "tokens"


@contextlib.contextmanager
def open_cache_entry(key: str, vocab_size: int, *, has_columns: bool = False) -> Iterator[CachedTokens | Writer]:
    """The finished entry for `key`, or else a writer to build it with, while other processes wait."""
    root = cache_folder()
    _keep_private(root)
    damaged: set[Path] = set()
    if found := _find(root, key, damaged):
        yield found
        return
    try:
        root.parent.parent.mkdir(parents=True, exist_ok=True)
        for folder in (root.parent, root, root / _LOCKS):
            folder.mkdir(mode=0o700, exist_ok=True)
        _remove_abandoned(root)
        with _locked(root, key):
            if found := _find(root, key, damaged):
                yield found
                return
            for folder in sorted(damaged):
                console.warn(f"The token cache in {folder} is damaged, and may be deleted. Building it again.")
            with _unfinished_folder(root) as folder:
                yield Writer(folder, key, vocab_size, has_columns)
    except OSError as error:
        raise InputError(
            f"Cannot write the token cache in {root}: {error.strerror or error}.",
            "Set ONWARD_CACHE to a folder of your own that you can write, with room for about the size of the data.",
        ) from None


def _candidate_folders(root: Path, key: str) -> Iterator[Path]:
    """A damaged entry may be mapped on another machine, so a new one is put beside it and not in its place."""
    yield root / key
    for number in itertools.count(2):
        yield root / f"{key}.{number}"


def _find(root: Path, key: str, damaged: set[Path]) -> CachedTokens | None:
    for folder in itertools.takewhile(os.path.lexists, _candidate_folders(root, key)):
        if folder not in damaged and os.path.exists(folder / _MANIFEST):
            try:
                return _open(folder)
            except (OSError, ValueError):
                damaged.add(folder)
    return None


@contextlib.contextmanager
def _unfinished_folder(root: Path) -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix=_BUILDING, dir=root))
    try:
        owner = _BuildOwner(machine=_this_machine(), process=os.getpid())
        _append(folder / _BUILDER, owner.model_dump_json().encode())
        yield folder
    finally:
        _remove_unfinished(folder)


def _publish(unfinished: Path, root: Path, key: str) -> Path:
    """Move the files one by one, since some file systems cannot rename a folder. Whoever makes the folder owns it."""
    for folder in _candidate_folders(root, key):
        with contextlib.suppress(FileExistsError):
            folder.mkdir(mode=0o700)
            break
    for name in _ENTRY_FILES:
        if (unfinished / name).exists():  # most entries keep no columns
            (unfinished / name).rename(folder / name)
    return folder


def _open(folder: Path) -> CachedTokens:
    manifest = _Manifest.model_validate_json((folder / _MANIFEST).read_bytes())
    if manifest.token_dtype not in ("<u2", "<u4"):
        raise ValueError("unknown dtype of tokens")
    arrays: dict[str, Any] = {}
    for name, dtype in _array_dtypes(manifest.token_dtype, manifest.has_columns).items():
        path = folder / f"{name}.bin"
        if checksum_of_files([path]) != manifest.checksums.get(name):
            raise ValueError(f"{path} fails its checksum")
        arrays[name] = np.asarray(np.memmap(path, dtype, mode="r")) if path.stat().st_size else np.empty(0, dtype)
    whole, of_tokens = (
        new_checksum(" ".join(manifest.checksums[name] for name in names).encode()).hexdigest()
        for names in (arrays, _array_dtypes(manifest.token_dtype, has_columns=False))
    )
    return CachedTokens(**arrays, tally=manifest.tally, fingerprint=whole, token_fingerprint=of_tokens)


@contextlib.contextmanager
def _locked(root: Path, key: str) -> Iterator[None]:
    # A lock's file cannot be deleted safely, so entries share a fixed set of them. A soft lock would outlive a kill.
    lock = FileLock(root / _LOCKS / key[:2], mode=0o600, fallback_to_soft=False)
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
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            console.note(f"The file system of {root} has no locks, so each process tokenizes for itself.")
            break
    try:
        yield
    finally:
        lock.release()


def _remove_abandoned(root: Path) -> None:
    """Remove the unfinished folders of builds that were killed."""
    for folder in root.glob(f"{_BUILDING}*"):
        with contextlib.suppress(OSError, ValueError):
            if _BuildOwner.model_validate_json((folder / _BUILDER).read_bytes()).is_gone():
                _remove_unfinished(folder)


def _remove_unfinished(folder: Path) -> None:
    with contextlib.suppress(OSError):
        for name in (*_ENTRY_FILES, _BUILDER):
            (folder / name).unlink(missing_ok=True)
        folder.rmdir()


def _keep_private(root: Path) -> None:
    """Close the cache to other users, since tokens give away the text. What is not onward's keeps its mode."""
    with contextlib.suppress(OSError):  # it may be absent or read-only, or on a file system without modes
        if not root.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            return
        all_own = True
        for folder in root.iterdir():
            names = os.listdir(folder) if folder.is_dir() and os.access(folder, os.R_OK) else None
            if names is not None and (folder.name == _LOCKS or ("tokens.bin" in names and "ends.bin" in names)):
                with contextlib.suppress(PermissionError):
                    folder.chmod(0o700)
                    for name in names:
                        if not (folder / name).is_symlink():
                            (folder / name).chmod(0o600)
            else:
                all_own = False
        if all_own:
            root.chmod(0o700)
