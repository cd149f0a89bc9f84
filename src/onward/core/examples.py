"""Tokenized examples: where `data`, which makes them, meets `models`, which learns from them."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

IGNORED = -100


@dataclass(frozen=True)
class Example:
    """One or more documents laid end to end, none of which attends to another.

    For a language model, `labels` lines up with `input_ids` unshifted, and is IGNORED where nothing is to be
    predicted, which includes every document's first token. For a classifier it holds the one class.
    """

    input_ids: NDArray[np.int64]
    labels: NDArray[np.int64]
    document_lengths: tuple[int, ...]


def count_targets(example: Example) -> int:
    return int(np.count_nonzero(example.labels != IGNORED))


class Source(Protocol):
    """Examples by index. Each has at least one target."""

    @property
    def fingerprint(self) -> str:
        """Changes when, and only when, the examples do."""

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The tokens in each example, so that passes are planned without loading any."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Example: ...
