"""A checksum of the source that a function depends on, and of the plain values that it was made with.

The whole file would not do: a script that defines a loss also holds settings that may change between launches.
"""

import ast
import contextlib
import dis
import functools
import inspect
import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from onward.checksums import new_checksum
from onward.usercode.failures import is_library

_STORES = ("STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def fingerprint_of(target: Any) -> str:
    walk = _Walk()
    walk.visit(target, is_named=True)
    values = [f"{name}={value}" for name, value in walk.values if name not in walk.assigned]
    return new_checksum("\0".join([*walk.sources, *values]).encode(errors="backslashreplace")).hexdigest()


class _Walk:
    """Follows the user's own code through the names that it uses. A library's code counts by its name alone."""

    def __init__(self) -> None:
        self.sources: list[str] = []
        self.values: list[tuple[str, str]] = []
        self.assigned: set[str] = set()  # what the code itself changes is its state, and not its identity
        self._seen: dict[int, Any] = {}
        self._globals_seen: set[tuple[int, str]] = set()

    def visit(self, value: Any, name: str = "", *, is_named: bool = False) -> None:
        """`is_named`: a setting names it, so its source counts even in an installed package."""
        if _is_plain(value):
            self.values.append((name, repr(value)))
            return
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, functools.partial):
            self.visit(value.func, is_named=is_named)
            self._members({f"argument {key}": one for key, one in (*enumerate(value.args), *value.keywords.items())})
        elif isinstance(value, MethodType):
            self.visit(value.__func__, is_named=is_named)
            self.visit(value.__self__, is_named=is_named)
        elif isinstance(value, FunctionType):
            self._function(value, is_named)
        elif isinstance(value, type):
            self._class(value, is_named)
        elif isinstance(value, ModuleType):
            self._module(value)
        elif isinstance(value, property):
            self.visit(value.fget)
        elif (wrapped := _wrapped(value)) is not None:
            self.visit(wrapped, is_named=is_named)
        elif is_named or _is_own(type(value)):
            self.visit(type(value), is_named=is_named)
            self._members(getattr(value, "__dict__", {}))

    def _members(self, members: dict[str, Any]) -> None:
        for name, value in sorted(members.items()):
            if not (name.startswith("__") and _is_plain(value)):  # such as the module's name, or a line's number
                self.visit(value, name)

    def _function(self, function: FunctionType, is_named: bool) -> None:
        if is_library(function.__code__.co_filename):
            if hasattr(function, "__wrapped__"):
                self.visit(function.__wrapped__, is_named=is_named)
            else:
                self.sources.append(_source_of(function.__code__) if is_named else function.__qualname__)
            return
        self.sources.append(_source_of(function.__code__))
        instructions = [one for code in _nested(function.__code__) for one in dis.get_instructions(code)]
        if function.__name__ not in ("__init__", "__post_init__"):
            self.assigned.update(one.argval for one in instructions if one.opname in _STORES)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # an empty cell
                self.visit(cell.cell_contents, name)
        defaults = (*enumerate(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items())
        self._members({f"default {key}": value for key, value in defaults})
        for name in sorted({one.argval for one in instructions if one.opname in ("LOAD_GLOBAL", "LOAD_NAME")}):
            self._global(function.__globals__, name)

    def _global(self, namespace: dict[str, Any], name: str) -> None:
        """By the statements that make it, since its value may be state, or may come from this machine."""
        if name not in namespace or (id(namespace), name) in self._globals_seen:
            return
        self._globals_seen.add((id(namespace), name))
        value, source = namespace[name], _text_of(namespace.get("__file__"))
        statements = [] if isinstance(value, ModuleType) else _statements_by_name(source).get(name, [])
        for statement in statements:
            self.sources.append(ast.get_source_segment(source, statement) or "")
            for used in sorted({node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}):
                self._global(namespace, used)
        if not (statements and _is_plain(value)):  # as in a notebook, or for a constant from another file
            self.visit(value, name)

    def _class(self, kind: type, is_named: bool) -> None:
        self.sources.append(kind.__qualname__)
        for base in kind.__mro__:
            if _is_own(base):
                self._members(dict(vars(base)))
        if is_named and not _is_own(kind):
            self.visit(kind.__call__, is_named=True)

    def _module(self, module: ModuleType) -> None:
        file = vars(module).get("__file__")
        if file and not is_library(file):
            self.sources.append(_text_of(file))
            self._members({name: value for name, value in vars(module).items() if not _is_plain(value)})


def _is_plain(value: Any) -> bool:
    """Lists and dicts are not, since code often keeps its state in them."""
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str | bytes)


def _wrapped(value: Any) -> Any:
    """What a cache, `staticmethod` or `classmethod` holds."""
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    return inspect.getattr_static(value, "__wrapped__", None)


def _is_own(kind: type) -> bool:
    if kind.__module__ == "__main__":  # which has no file in a notebook
        return True
    with contextlib.suppress(TypeError, OSError):
        return not is_library(inspect.getfile(kind))
    return False


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _source_of(code: CodeType) -> str:
    """A lambda's line may hold other settings, so it counts by its instructions, as does code without a source."""
    if code.co_name != "<lambda>":
        with contextlib.suppress(OSError):
            return inspect.getsource(code).rstrip()
    instructions = [one for part in _nested(code) for one in dis.get_instructions(part)]
    return repr([(one.opname, _operand(one.argval)) for one in instructions])


def _operand(value: Any) -> Any:
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    return None if isinstance(value, CodeType) else value


def _text_of(file: str | None) -> str:
    if not (file and file.endswith(".py")):
        return ""
    linecache.checkcache(file)
    return "".join(linecache.getlines(file))


@functools.lru_cache(maxsize=16)
def _statements_by_name(source: str) -> dict[str, list[ast.stmt]]:
    """A module's statements outside its functions, under each name that they assign to or call a method of."""
    found: dict[str, list[ast.stmt]] = {}
    waiting: list[ast.AST] = []
    with contextlib.suppress(SyntaxError):  # the file is being edited, and is no longer what runs
        waiting.append(ast.parse(source))
    while waiting:
        node = waiting.pop(0)
        targets: list[ast.expr] = []
        if isinstance(node, ast.Assign):
            targets = node.targets
        elif isinstance(node, ast.AugAssign | ast.AnnAssign):
            targets = [node.target]
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            targets = [node.value.func.value] if isinstance(node.value.func, ast.Attribute) else []
        elif not isinstance(node, (*_DEFINITIONS, ast.expr)):
            waiting += ast.iter_child_nodes(node)
        for name in {part.id for target in targets for part in ast.walk(target) if isinstance(part, ast.Name)}:
            assert isinstance(node, ast.stmt)
            found.setdefault(name, []).append(node)
    return found
