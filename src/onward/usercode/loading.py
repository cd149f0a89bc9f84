"""Imports what a setting names. Only the present command may lead here, and never a stored run."""

import contextlib
import functools
import importlib
import inspect
import linecache
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from onward.checksums import new_checksum
from onward.errors import InputError, OnwardError, Stopped, TemporaryError
from onward.usercode.failures import TemporaryUserCodeError, UserCodeError, describe, is_out_of_memory
from onward.usercode.fingerprint import fingerprint_of
from onward.usercode.reference import SPELLINGS, Reference

# Settings that name the same file share its module, and an object is made once however often it is asked for.
_files: dict[tuple[Path, bytes], ModuleType] = {}
_loaded: dict[tuple[str, int], "UserCode"] = {}


@dataclass(frozen=True, eq=False)
class UserCode:
    """A function or an object. Calling this calls it, and raises `UserCodeError` for any exception."""

    key: str  # of the setting
    reference: Reference
    target: Any
    decides_result: bool  # its source is then part of the run's identity

    @property
    def name(self) -> str:
        return self.reference.name

    @functools.cached_property
    def fingerprint(self) -> str:
        return fingerprint_of(self.target)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        with self.running():
            return self.target(*arguments, **keywords)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """For calls of the object's methods."""
        try:
            yield
        except (Stopped, UserCodeError):
            raise
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error) or type(self.target).__module__.startswith("onward."):
                raise
            advice = error.remedy if isinstance(error, OnwardError) else ""
            cause = f"{self._title} failed: {describe(error, self._file)}"
            if isinstance(error, TemporaryError):
                raise TemporaryUserCodeError(cause, advice) from error
            raise UserCodeError(cause if "\n" in cause else cause + self._where, self._remedy(advice)) from error

    def fault(self, what: str, advice: str = "") -> UserCodeError:
        """For a result that cannot be used. `what` continues the sentence, as in "returned a list"."""
        return UserCodeError(f"{self._title} {what}.{self._where}", self._remedy(advice))

    @property
    def _title(self) -> str:
        return f"{self.key}: {self.name}"

    def _remedy(self, advice: str) -> str:
        allowing = f" with allow_changes (--allow-changes {self.key})" if self.decides_result else ""
        return f"{advice} Mend the code, and run the same command{allowing} to resume.".strip()

    @property
    def _definition(self) -> Any:
        target = self.target
        while isinstance(target, functools.partial):
            target = target.func
        return inspect.unwrap(target) if inspect.isroutine(target) else type(target)

    @property
    def _file(self) -> str | None:
        with contextlib.suppress(TypeError, OSError):
            return inspect.getfile(self._definition)
        return None

    @property
    def _where(self) -> str:
        with contextlib.suppress(TypeError, OSError):
            return f"\n  defined at {self._file}, line {inspect.getsourcelines(self._definition)[1]}"
        return ""


def load(reference: Reference, key: str, *, decides_result: bool = False) -> UserCode:
    """A class is called without arguments, and its instance is used."""
    if (key, id(reference)) not in _loaded:
        target = _named(reference, key) if reference.given is None else reference.given
        if isinstance(target, type):
            with _importing(key, f"{reference.name}()"):
                target = target()
        _loaded[key, id(reference)] = UserCode(key, reference, target, decides_result)
    return _loaded[key, id(reference)]


def forget_loaded() -> None:
    """The next job then runs each file anew, as it would in a process of its own."""
    _files.clear()
    _loaded.clear()


def _named(reference: Reference, key: str) -> Any:
    if not reference.place:
        raise InputError(f"{key} does not know {reference}.", f"Write {SPELLINGS}, or from Python give the object.")
    is_file = reference.place.endswith(".py")
    module = _run_file(reference.place, key) if is_file else _import_module(reference.place, key)
    if getattr(module, reference.name, None) is None:
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        remedy = f"It defines: {', '.join(own[:12])}." if own else "Define it at the top level there."
        raise InputError(f"{key}: {reference.place} has no {reference.name}.", remedy)
    return getattr(module, reference.name)


def _run_file(name: str, key: str) -> ModuleType:
    """From its source, since cached bytecode can miss an edit that was made within the same second."""
    path = Path(os.path.expandvars(name)).expanduser().resolve()
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"{key}: cannot read {path}: {error.strerror}.", "Check the path.") from None
    if (path, source) not in _files:
        module = ModuleType(f"_onward_user_{new_checksum(os.fsencode(path)).hexdigest()[:12]}")
        module.__file__ = str(path)
        sys.modules[module.__name__] = module
        linecache.cache.pop(str(path), None)
        _search_also(path.parent)
        with _importing(key, name):
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        _files[path, source] = module
    return _files[path, source]


def _import_module(name: str, key: str) -> ModuleType:
    _search_also(Path.cwd())
    with _importing(key, name):
        return importlib.import_module(name)


def _search_also(folder: Path) -> None:
    """Last, so that a user's `tokenize.py` cannot take the place of Python's own."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


@contextlib.contextmanager
def _importing(key: str, what: str) -> Iterator[None]:
    try:
        yield
    except Stopped:
        raise
    except (Exception, SystemExit) as error:
        remedy = "Check the name and mend the code. A class is called without arguments; name an instance to give some."
        raise InputError(f"{key}: cannot load {what}: {describe(error)}", remedy) from error
