"""State as JSON and tensors. Only the kinds of value listed here are stored, and loading runs no code."""

import base64
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from onward import compat
from onward.checkpoint.safetensors_io import DTYPE_CODES, DTYPES, StoredTensor
from onward.distributed.dtensor import is_sharded
from onward.errors import InputError

_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset, torch.Size)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_MAX_DEPTH = 64


@dataclass(frozen=True)
class Replicated:
    """A tensor that is the same on every rank, so that the first alone writes it."""

    tensor: torch.Tensor


@dataclass(frozen=True)
class Partial:
    """This rank's term of a sum over the ranks."""

    tensor: torch.Tensor


class StateEncoder:
    """Turns values into JSON, and collects the tensors that this rank is to write."""

    def __init__(self, rank: int = 0) -> None:
        self._rank = rank
        self.tensors: dict[str, torch.Tensor] = {}

    def encode(self, value: Any, path: str, depth: int = 0) -> Any:
        if depth > _MAX_DEPTH:
            raise _unstorable(path[:200], f"nested over {_MAX_DEPTH} deep")

        def each(items: Any) -> list[Any]:
            return [self.encode(item, f"{path}/{place}", depth + 1) for place, item in enumerate(items)]

        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"$float": repr(value)}
        if isinstance(value, torch.Tensor | Replicated | Partial):
            return self._tensor(value, path)
        if kind is list:
            return each(value)
        if kind in _COLLECTIONS.values():
            return {f"${kind.__name__}": each(sorted(value, key=repr) if isinstance(value, set | frozenset) else value)}
        if kind is deque:
            return {"$deque": [each(value), value.maxlen]}
        if kind in _MAPPINGS.values() or (kind is defaultdict and value.default_factory in _FACTORIES.values()):
            return self._mapping(value, path, depth + 1)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            return {"$array": self._tensor(torch.from_numpy(np.array(value)), path), "scalar": kind is not np.ndarray}
        if kind is bytes:
            return {"$bytes": base64.b64encode(value).decode()}
        if kind is torch.dtype and value in DTYPE_CODES:
            return {"$dtype": DTYPE_CODES[value]}
        if isinstance(value, torch.device | PurePath):
            return {"$device" if kind is torch.device else "$path": str(value)}
        raise _unstorable(path, f"a {kind.__name__}")

    def _mapping(self, value: Any, path: str, depth: int) -> Any:
        items = {key: self.encode(item, f"{path}/{key}", depth) for key, item in value.items()}
        if type(value) is dict and all(type(key) is str and not key.startswith("$") for key in value):
            return items
        pairs = [[self.encode(key, path, depth), item] for key, item in items.items()]
        if type(value) is defaultdict:
            return {"$defaultdict": [pairs, getattr(value.default_factory, "__name__", None)]}
        return {f"${type(value).__name__}": pairs}

    def _tensor(self, value: torch.Tensor | Replicated | Partial, key: str) -> Any:
        tensor = value if isinstance(value, torch.Tensor) else value.tensor
        if tensor.is_sparse:
            parts = [*compat.sparse_parts(tensor), tuple(tensor.shape), tensor.is_coalesced()]
            return {"$sparse": self.encode(parts, key)}
        if tensor.is_meta or tensor.dtype not in DTYPE_CODES or tensor.layout != torch.strided:
            raise _unstorable(key, f"a {tensor.dtype} tensor with layout {tensor.layout} on {tensor.device}")
        if self._rank and value is tensor and not is_sharded(tensor):
            key = f"{key}@{self._rank}"
        while key in self.tensors:  # as for the keys 1 and "1"
            key += "'"
        if not (self._rank and isinstance(value, Replicated) and not is_sharded(tensor)):
            self.tensors[key] = tensor
        return {"$tensor": key}


def _unstorable(path: str, what: str) -> InputError:
    return InputError(
        f"Cannot store {path}: it is {what}.",
        "A checkpoint holds tensors, arrays, numbers, text, bytes, and lists, tuples, sets and dicts of those, "
        "never pickled objects. Have state_dict() return such values.",
    )


def decode(tree: Any, find: Callable[[str], StoredTensor], *, lazy: bool = False) -> Any:
    """With `lazy`, tensors stay on disk as StoredTensor, for the caller to read where it wants them."""

    def walk(node: Any) -> Any:
        if isinstance(node, list):
            return [walk(item) for item in node]
        if not isinstance(node, dict):
            return node
        tag, body = next(iter(node.items()), ("", ""))
        if not tag.startswith("$"):
            return {key: walk(item) for key, item in node.items()}
        if tag == "$tensor":
            return find(body) if lazy else find(body).load()
        if tag == "$array":
            array = decode(body, find).numpy()
            return array[()] if node["scalar"] else array
        if tag == "$sparse":
            indices, values, shape, coalesced = decode(body, find)
            return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=coalesced, check_invariants=True)
        return _BUILDERS[tag[1:]](walk(body))

    return walk(tree)


_BUILDERS: Mapping[str, Callable[[Any], Any]] = {
    **_COLLECTIONS,
    "dict": dict,
    "OrderedDict": OrderedDict,
    "Counter": lambda pairs: Counter(dict(pairs)),
    "defaultdict": lambda body: defaultdict(_FACTORIES[body[1]], body[0]),
    "deque": lambda body: deque(*body),
    "float": float,
    "bytes": base64.b64decode,
    "dtype": DTYPES.__getitem__,
    "device": torch.device,
    "path": Path,
}
