"""Examples as tensors. All that depends on their lengths is worked out here, on the host."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from onward.core.examples import IGNORED, Example
from onward.core.token_types import TypedExample


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From pinned memory, a copy to a GPU does not wait for the work queued before it."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


@dataclass(frozen=True)
class _Movable:
    def to(self, device: torch.device) -> Self:
        tensors = {name: send(value, device) for name, value in vars(self).items() if isinstance(value, torch.Tensor)}
        return dataclasses.replace(self, **tensors)


@dataclass(frozen=True)
class PackedBatch(_Movable):
    """Documents end to end, with positions that restart."""

    input_ids: torch.Tensor
    position_ids: torch.Tensor
    predictors: torch.Tensor  # the places whose next token is a target
    targets: torch.Tensor
    document_lengths: tuple[int, ...]
    document_targets: tuple[int, ...]

    @property
    def tokens(self) -> int:
        return len(self.input_ids)

    @property
    def target_count(self) -> int:
        return len(self.targets)


def pack(examples: Sequence[Example]) -> PackedBatch:
    lengths = tuple(length for example in examples for length in example.document_lengths)
    labels = np.concatenate([example.labels for example in examples])
    places = np.flatnonzero(labels != IGNORED)
    return PackedBatch(
        input_ids=torch.tensor(np.concatenate([example.input_ids for example in examples]), dtype=torch.int64),
        position_ids=torch.tensor(np.concatenate([np.arange(length) for length in lengths]), dtype=torch.int64),
        predictors=torch.tensor(places - 1, dtype=torch.int64),
        targets=torch.tensor(labels[places], dtype=torch.int64),
        document_lengths=lengths,
        document_targets=tuple(np.diff(np.searchsorted(places, np.cumsum([0, *lengths]))).tolist()),
    )


@dataclass(frozen=True)
class PaddedBatch(_Movable):
    """One row an example, padded on the right, with one class each."""

    input_ids: torch.Tensor
    attention_mask: torch.Tensor
    targets: torch.Tensor
    tokens: int
    token_type_ids: torch.Tensor | None = None

    @property
    def target_count(self) -> int:
        return len(self.targets)


def pad(examples: Sequence[Example], pad_token_id: int) -> PaddedBatch:
    lengths = np.array([len(example.input_ids) for example in examples])
    mask = np.arange(lengths.max()) < lengths[:, None]
    input_ids = np.full(mask.shape, pad_token_id, dtype=np.int64)
    input_ids[mask] = np.concatenate([example.input_ids for example in examples])
    targets = torch.tensor(np.concatenate([example.labels for example in examples]), dtype=torch.int64)
    types = np.zeros_like(input_ids)
    for row, example in zip(types, examples, strict=True):
        if isinstance(example, TypedExample):
            row[: len(example.input_ids)] = example.token_type_ids
    return PaddedBatch(
        input_ids=torch.tensor(input_ids),
        attention_mask=torch.tensor(mask, dtype=torch.int64),
        targets=targets,
        tokens=int(lengths.sum()),
        token_type_ids=torch.tensor(types) if types.any() else None,
    )
