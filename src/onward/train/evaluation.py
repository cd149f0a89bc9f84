"""Held-out loss and metrics, in memory that does not grow with the data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from onward.engine.examples import TokenizedDataset
from onward.engine.metrics import Mean, StoredMetric, accumulate, as_numbers, value_of
from onward.train.steps import Batcher, RankShare, first_of

_EXAMPLES_AT_ONCE = 256  # for each rank, split into micro-batches together


@dataclass(frozen=True)
class Evaluation:
    sets: Mapping[str, TokenizedDataset]
    batcher: Batcher

    def keys(self) -> list[str]:
        names = ["", *(f"{name}_" for name in self.sets if len(self.sets) > 1)] if self.sets else []
        figures = ("loss", *self.batcher.objective.task.evaluation_metrics)
        return [f"eval_{name}{figure}" for name in names for figure in figures]

    @torch.no_grad()
    def run(self, should_stop: Callable[[], bool] = bool) -> dict[str, float | None] | None:
        """`eval_loss` is over the targets of all sets. None if a stop cut it short."""
        partials: dict[str, StoredMetric] = {}
        self.batcher.objective.train(False)
        try:
            for name, source in self.sets.items():
                measured = self._measure(source, should_stop)
                if measured is None:
                    return None
                for figure, partial in measured:
                    accumulate(partials, f"eval_{figure}", partial)
                    accumulate(partials, f"eval_{name}_{figure}", partial)
        finally:
            self.batcher.objective.train(True)
        return {key: value_of(partials[key]) for key in self.keys() if key in partials}

    def _measure(
        self, source: TokenizedDataset, should_stop: Callable[[], bool]
    ) -> list[tuple[str, StoredMetric]] | None:
        """The figures of every rank."""
        world, partials = self.batcher.world, dict[str, StoredMetric]()
        stride = _EXAMPLES_AT_ONCE * world.size
        for start in range(0, len(source), stride):
            share = self._share(source, range(start, min(start + stride, len(source))))
            accumulate(partials, "loss", [0.0, first_of(share.uncomputed) * world.is_first])
            for batch, places in self.batcher.batches(share):
                if should_stop():
                    return None
                loss = self.batcher.objective(batch)
                if places:
                    for figure, metric in {"loss": Mean(loss.summed, share.weight(places)), **loss.metrics}.items():
                        accumulate(partials, figure, as_numbers(metric))
        return [item for of_rank in world.gather(partials) for item in of_rank.items()]

    def _share(self, source: TokenizedDataset, indices: range) -> RankShare:
        if self.batcher.objective.task.prepares:
            return self.batcher.of_examples(self.batcher.prepared([source[index] for index in indices], None))
        return self.batcher.of_rows(source, indices)
