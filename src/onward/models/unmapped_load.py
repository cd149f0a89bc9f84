"""Has transformers read weights that it will convert, rather than map them.

The pages of a mapped file stay resident until the whole model is loaded. Beside frozen or 4-bit weights, that would
be the peak of the run.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from safetensors import safe_open

from onward import compat


class _Delegate:
    def __init__(self, wrapped: Any) -> None:
        self._wrapped = wrapped

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped, name)


class _Slice(_Delegate):
    def __getitem__(self, index: Any) -> Any:
        # A buffer that was read may have any alignment, and a kernel's rounding may depend on it.
        return self._wrapped[index].clone()


class _File(_Delegate):
    def __enter__(self) -> "_File":
        return self

    def __exit__(self, *error: object) -> None:
        self._wrapped.__exit__(*error)

    def get_slice(self, key: str) -> _Slice:
        return _Slice(self._wrapped.get_slice(key))


def _open(path: Any, **options: Any) -> _File:
    return _File(safe_open(path, **options | {"backend": "pread"}))


@contextlib.contextmanager
def loading_unmapped() -> Iterator[None]:
    with compat.opening_safetensors_with(_open):
        yield
