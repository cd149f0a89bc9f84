"""What a micro-batch holds beyond the weights and the optimizer, in terms that hold for any number of blocks."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class ActivationMemory:
    """In bytes."""

    kept: tuple[int, ...]  # by each block, for the backward pass
    block_input: int  # all that a recomputed block keeps
    outside: int  # kept by the embedding, the last norm and the loss
    block_rise: int  # for a moment, on top of what is kept, while a block runs
    loss_rise: int  # the same, for the head and the loss
    tail: int  # in all, once the blocks are done: the embedding's gradient

    def inputs(self, recomputed: int) -> int:
        return sum(min(kept, self.block_input) for kept in self.kept[:recomputed])

    def peak(self, recomputed: int, *, offloaded: bool = False) -> int:
        inputs = self.inputs(min(recomputed, 1) if offloaded else recomputed) + self.outside
        at_the_loss = inputs + sum(self.kept[recomputed:]) + max(self.loss_rise, self.block_rise)
        running_again = inputs + max(self.kept[:recomputed], default=0) + self.block_rise
        return max(at_the_loss, running_again, self.tail)

    def keeping(self, times: float) -> "ActivationMemory":
        """Of a micro-batch with that many times the documents, which run one after another."""
        kept, block_input, outside = self.kept, round(self.block_input * times), round(self.outside * times)
        return dataclasses.replace(
            self, kept=tuple(round(size * times) for size in kept), block_input=block_input, outside=outside
        )

    def with_more_targets(self, share: float) -> "ActivationMemory":
        """For that further share of the tokens, the loss holds rows and their gradients."""
        rows = round(share * self.block_input)
        return dataclasses.replace(self, outside=self.outside + rows, loss_rise=self.loss_rise + 2 * rows)

    def times(self, share: float) -> "ActivationMemory":
        return ActivationMemory((0,) * len(self.kept), 0, 0, 0, 0, self.tail).towards(self, share, share)

    def towards(self, other: "ActivationMemory", share: float, share_of_loss: float) -> "ActivationMemory":
        """That share of the way to another."""

        def between(mine: int, its: int, part: float = share) -> int:
            return round(mine + (its - mine) * part)

        return ActivationMemory(
            tuple(map(between, self.kept, other.kept)),
            between(self.block_input, other.block_input),
            between(self.outside, other.outside),
            between(self.block_rise, other.block_rise),
            between(self.loss_rise, other.loss_rise, share_of_loss),
            between(self.tail, other.tail),
        )


def largest(memories: Iterable[ActivationMemory]) -> ActivationMemory:
    """One that covers them all."""
    kept, *others = zip(*(vars(activations).values() for activations in memories), strict=True)
    return ActivationMemory(tuple(map(max, zip(*kept, strict=True))), *map(max, others))
