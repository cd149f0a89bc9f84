"""Held-out loss and accuracy, in memory that does not grow with the data."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch

from onward.core.examples import Source
from onward.core.protocols import Objective
from onward.core.split import Split
from onward.core.world import World

_EXAMPLES_AT_ONCE = 256  # for each rank, split into passes together


@dataclass(frozen=True)
class Evaluation:
    sets: Mapping[str, Source]
    split_for: Callable[[Source], Split]
    objective: Objective
    device: torch.device
    world: World

    def keys(self) -> list[str]:
        names = ["", *(f"{name}_" for name in self.sets if len(self.sets) > 1)] if self.sets else []
        return [f"eval_{name}{figure}" for name in names for figure in ("loss", "accuracy")]

    @torch.no_grad()
    def run(self, should_stop: Callable[[], bool] = bool) -> dict[str, float] | None:
        """`eval_loss` is over the targets of all sets. None if a stop cut it short."""
        self.objective.train(False)
        try:
            sums = []
            for source in self.sets.values():
                if (measured := self._sums(source, should_stop)) is None:
                    return None
                sums.append(measured)
        finally:
            self.objective.train(True)
        rows = [[sum(column) for column in zip(*sums, strict=True)], *(sums if len(sums) > 1 else [])]
        figures = [figure for loss, correct, targets in rows for figure in (loss / targets, correct / targets)]
        return dict(zip(self.keys(), figures, strict=True))

    def _sums(self, source: Source, should_stop: Callable[[], bool]) -> list[float] | None:
        loss = correct = targets = 0.0
        for indices, counts in self._passes(source):
            if should_stop():
                return None
            batch = self.objective.collate([source[index] for index in indices]).to(self.device)
            result = self.objective(batch, 1.0)
            if counts:
                assert result.correct is not None
                loss, correct = loss + float(result.summed), correct + float(result.correct)
                targets += batch.target_count
        return [sum(column) for column in zip(*self.world.gather((loss, correct, targets)), strict=True)]

    def _passes(self, source: Source) -> Iterator[tuple[list[int], bool]]:
        """A rank that has run out repeats an example to stay in step, and does not count it."""
        split, stride = self.split_for(source), _EXAMPLES_AT_ONCE * self.world.size
        for start in range(0, len(source), stride):
            indices = range(start, min(start + stride, len(source)))
            for groups in split(indices, self.world.size):
                own = groups[self.world.rank]
                yield [indices[place] for place in own or groups[0][:1]], bool(own)
