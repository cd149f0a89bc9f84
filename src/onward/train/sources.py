"""Tells the sources of a mix apart in the log."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from onward.data.prepare import PreparedData
from onward.engine.metrics import Mean, Metric, of_source
from onward.models.collate import Batch, PackedBatch


@dataclass(frozen=True)
class SourceLog:
    data: PreparedData
    pads: bool  # whether the examples' `lengths` may count padding

    def names(self, indices: Sequence[int]) -> list[str]:
        ends = np.cumsum([len(part.source) for part in self.data.train])
        return [self.data.train[place].name for place in np.searchsorted(ends, indices, side="right")]

    def tokens(self, indices: Sequence[int]) -> dict[str, Metric]:
        """Of a whole step's rows."""
        source, counts = self.data.source, dict.fromkeys((part.name for part in self.data.train), 0)
        lengths = [len(source[index].input_ids) for index in indices] if self.pads else source.lengths[list(indices)]
        for name, length in zip(self.names(indices), lengths, strict=True):
            counts[name] += int(length)
        return {of_source(name, "tokens"): Mean(count, 1) for name, count in counts.items()}

    def labelled(self, batch: Batch, indices: Sequence[int]) -> Batch:
        """`batch` has these rows, as they are."""
        return replace(batch, sources=tuple(self.names(indices))) if isinstance(batch, PackedBatch) else batch
