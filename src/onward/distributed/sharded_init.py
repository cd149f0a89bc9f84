"""Runs a model's own random initialisation while holding one matrix at a time, and this rank's rows of the rest."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from onward import compat
from onward.errors import InputError


@dataclass
class _Matrix:
    whole: torch.Tensor
    rows: slice
    kept: torch.Tensor | None = None  # while `whole` has no memory

    def put_away(self) -> None:
        self.kept = self.whole[self.rows].clone()
        self.whole.untyped_storage().resize_(0)

    def bring_back(self) -> None:
        if self.kept is not None:
            self.whole.untyped_storage().resize_(self.whole.nbytes)
            self.whole.fill_(torch.nan)[self.rows] = self.kept  # so that a use of the other rows shows
            self.kept = None


class OwnRows(compat.TorchDispatchMode):  # type: ignore[misc]
    """Every rank makes every draw, in the order of a single process, so the weights do not depend on the ranks."""

    def __init__(self, rows_of: Callable[[int], slice]) -> None:
        super().__init__()
        self._rows_of = rows_of
        self._matrices: dict[torch.UntypedStorage, _Matrix] = {}
        self._in_memory: set[torch.UntypedStorage] = set()

    @contextlib.contextmanager
    def constructing(self) -> Iterator[None]:
        with register_module_parameter_registration_hook(self._watch), self:
            yield

    def _watch(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        storage = parameter.untyped_storage()
        is_plain = parameter.is_contiguous() and parameter.nbytes == storage.nbytes() and storage.resizable()
        if parameter.dim() > 1 and parameter.is_floating_point() and is_plain and storage not in self._matrices:
            self._matrices[storage] = _Matrix(parameter.detach(), self._rows_of(len(parameter)))
            self._in_memory.add(storage)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [leaf for leaf in compat.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if needed := {tensor.untyped_storage() for tensor in tensors} & self._matrices.keys():
            for storage in self._in_memory - needed:
                self._matrices[storage].put_away()
            for storage in needed:
                self._matrices[storage].bring_back()
            self._in_memory = needed
        return function(*args, **kwargs or {})

    def fill(self, parameters: Iterable[nn.Parameter]) -> None:
        """Give these their memory back. Only this rank's rows hold values."""
        for parameter in parameters:
            if matrix := self._matrices.pop(parameter.untyped_storage(), None):
                matrix.bring_back()
            if parameter.detach()[self._rows_of(len(parameter))].isnan().any():
                raise InputError(
                    "This architecture initialises some parameters from others, which fsdp cannot do shard by shard.",
                    "Train one step with parallel: ddp, and resume with parallel: fsdp.",
                )
        self._in_memory.clear()
