"""Tokens on disk, mapped into memory, for their owner alone.

An entry is built in a folder of its own and then renamed into place, its manifest last. It is never changed or removed
after that, so nothing rests on the lock, which only saves several processes from doing the same work.
"""

import contextlib
import errno
import itertools
import os
import socket
import stat
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
_ENTRY_FILES = ("tokens.bin", "ends.bin", "labels.bin", _MANIFEST)
_BUILDING = "building-"
_LOCKS = "locks"
_POLL_SECONDS = 0.2
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, 524)  # the last is the kernel's ENOTSUPP, from Cray's DVS


class _Manifest(BaseModel):
    token_type: str
    checksums: dict[str, str]
    tally: Tally


class _Builder(BaseModel):
    """The record by which an unfinished folder is known to be onward's, and whose it is."""

    machine: str
    process: int

    def is_gone(self) -> bool:
        """Of a process on another machine nothing is known."""
        return self.machine == _this_machine() and not psutil.pid_exists(self.process)


def _this_machine() -> str:
    """Containers may share a host's name, and number their processes apart."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text().strip(), os.readlink("/proc/self/ns/pid")]
    return " ".join(parts)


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


def _append(path: Path, content: bytes) -> None:
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)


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
            _append(self._folder / f"{name}.bin", content)
            self._checksums[name].update(content)
        self.token_count += len(tokens)

    def commit(self, tally: Tally) -> None:
        """Without fsync: what a power cut spoils fails its checksum, and is built again."""
        self.write(np.empty(0), ())
        checksums = {name: checksum.hexdigest() for name, checksum in self._checksums.items()}
        manifest = _Manifest(token_type=self._types["tokens"], checksums=checksums, tally=tally)
        _append(self._folder / _MANIFEST, manifest.model_dump_json().encode())


def cache_folder() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("ONWARD_CACHE") or Path(user_cache, "onward")).expanduser() / "tokens"


def cached_tokens(key: str, vocab_size: int, build: Callable[[Writer], Tally]) -> CachedTokens:
    """The entry for `key`. Of several processes that find none, one builds it and the others wait."""
    root = cache_folder()
    _keep_private(root)
    tried: set[Path] = set()
    found = _find(root, key, tried)
    if found:
        return found
    try:
        root.parent.parent.mkdir(parents=True, exist_ok=True)
        for folder in (root.parent, root, root / _LOCKS):
            folder.mkdir(mode=0o700, exist_ok=True)
        _remove_abandoned(root)
        with _taking_turns(root, key):
            found = _find(root, key, tried)
            if found:
                return found
            for folder in sorted(tried):
                console.warn(f"The token cache in {folder} is damaged, and may be deleted. Building it again.")
            return _build(root, key, "<u2" if vocab_size <= 2**16 else "<u4", build)
    except OSError as error:
        raise InputError(
            f"Cannot write the token cache in {root}: {error.strerror or error}.",
            "Set ONWARD_CACHE to a folder of your own that you can write, with room for about the size of the data.",
        ) from None


def _places(root: Path, key: str) -> Iterator[Path]:
    """A damaged entry may be mapped on another machine, so a new one is put beside it and not in its place."""
    yield root / key
    for number in itertools.count(2):
        yield root / f"{key}.{number}"


def _find(root: Path, key: str, tried: set[Path]) -> CachedTokens | None:
    for folder in itertools.takewhile(os.path.lexists, _places(root, key)):
        if folder not in tried and os.path.exists(folder / _MANIFEST):
            try:
                return _open(folder)
            except (OSError, ValueError):
                tried.add(folder)
    return None


def _build(root: Path, key: str, token_type: str, build: Callable[[Writer], Tally]) -> CachedTokens:
    unfinished = Path(tempfile.mkdtemp(prefix=_BUILDING, dir=root))
    try:
        builder = _Builder(machine=_this_machine(), process=os.getpid())
        _append(unfinished / _BUILDER, builder.model_dump_json().encode())
        writer = Writer(unfinished, token_type)
        writer.commit(build(writer))
        # A lock may hold on one machine only, so another may have finished first.
        found = _find(root, key, set())
        if found:
            return found
        folder = _publish(unfinished, root, key)
    finally:
        _remove_unfinished(unfinished)
    try:
        return _open(folder)
    except ValueError:
        raise TemporaryError(
            f"The token cache in {folder} does not read back as it was written.",
            "Run the same command again. If that fails too, set ONWARD_CACHE to a folder on another disk.",
        ) from None


def _publish(unfinished: Path, root: Path, key: str) -> Path:
    """File by file, since some file systems cannot rename a folder. Whoever makes the folder owns it."""
    for folder in _places(root, key):
        with contextlib.suppress(FileExistsError):
            folder.mkdir(mode=0o700)
            break
    for name in _ENTRY_FILES:
        (unfinished / name).rename(folder / name)
    return folder


def _open(folder: Path) -> CachedTokens:
    manifest = _Manifest.model_validate_json((folder / _MANIFEST).read_bytes())
    if manifest.token_type not in ("<u2", "<u4"):
        raise ValueError("unknown type of token")
    arrays: dict[str, Any] = {}
    for name, dtype in _types(manifest.token_type).items():
        path = folder / f"{name}.bin"
        if checksum_of_files([path]) != manifest.checksums.get(name):
            raise ValueError(f"{path} fails its checksum")
        arrays[name] = np.asarray(np.memmap(path, dtype, mode="r")) if path.stat().st_size else np.empty(0, dtype)
    fingerprint = new_checksum(" ".join(manifest.checksums.values()).encode()).hexdigest()
    return CachedTokens(**arrays, tally=manifest.tally, fingerprint=fingerprint)


@contextlib.contextmanager
def _taking_turns(root: Path, key: str) -> Iterator[None]:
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
    """What a killed build left."""
    for folder in root.glob(f"{_BUILDING}*"):
        with contextlib.suppress(OSError, ValueError):
            if _Builder.model_validate_json((folder / _BUILDER).read_bytes()).is_gone():
                _remove_unfinished(folder)


def _remove_unfinished(folder: Path) -> None:
    with contextlib.suppress(OSError):
        for name in (*_ENTRY_FILES, _BUILDER):
            (folder / name).unlink(missing_ok=True)
        folder.rmdir()


def _keep_private(root: Path) -> None:
    """The tokens are the data's text. Other things in the folder keep their modes, and then the folder does too."""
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
