"""Small gradients are added to their fp32 sums many at a time, since on a GPU each alone would cost a launch."""

import torch

from onward import compat

_MOST_ELEMENTS = 2**20  # of one gradient; a larger one takes longer to add than to launch
_BATCH_ELEMENTS = 2**22


def is_batched(total: torch.Tensor) -> bool:
    return total.is_cuda and total.numel() <= _MOST_ELEMENTS


class GradientBatch:
    """Call `add` within a backward pass. By its end every term is in its sum, with the bits of a plain `add_`."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._totals: list[torch.Tensor] = []
        self._terms: list[torch.Tensor] = []
        self._elements = 0

    def add(self, total: torch.Tensor, term: torch.Tensor) -> None:
        if not self._terms:
            compat.call_after_backward(self.flush)
        self._totals.append(total)
        self._terms.append(term)
        self._elements += term.numel()
        if self._elements >= _BATCH_ELEMENTS:
            self.flush()

    def flush(self) -> None:
        totals, terms = self._totals, self._terms
        self.clear()
        if not terms:
            return
        # Of the batched kernels only the copy takes two dtypes.
        wide = [torch.empty_like(total) for total in totals]
        compat.copy_each_(wide, terms)
        compat.add_each_(totals, wide)
