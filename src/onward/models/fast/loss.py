"""The output layer and cross-entropy, on supervised positions only and in chunks, so full logits never exist.

A chunk's logits are made for one block of the vocabulary at a time. On a CPU a block stays in the cache from its
product to its softmax, and the products themselves run half as fast again as over the whole vocabulary.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from onward.core.protocols import Loss
from onward.models.fast.architectures import Head
from onward.models.fast.products import add_product, product
from onward.models.weights import gradient_sum_of

CPU_BLOCK_WORDS = 1024
_GPU_BLOCK_WORDS = 32768


def _blocks(matrix: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return torch.split(matrix, CPU_BLOCK_WORDS if matrix.device.type == "cpu" else _GPU_BLOCK_WORDS)


def _adjusted(logits: torch.Tensor, head: Head) -> torch.Tensor:
    logits = logits.float() if head.scale == 1 else logits.float() * head.scale
    return torch.tanh(logits / head.cap) * head.cap if head.cap else logits


def _slope(adjusted: torch.Tensor, head: Head) -> torch.Tensor | float:
    """Of the cap, where there is one."""
    return 1 - (adjusted / head.cap).square() if head.cap else 1.0


def _place_in_block(targets: torch.Tensor, words: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For targets counted from the block's first word: a valid column for each row, and whether it is the target's."""
    column = targets.clamp(0, words - 1)
    return column, column == targets


def softmax_of_block(logits: torch.Tensor, targets: torch.Tensor, head: Head) -> tuple[torch.Tensor, ...]:
    """The block's own softmax with the targets left out, its log-sum-exp, and the targets' logits or else 0."""
    adjusted = _adjusted(logits, head)
    shares = adjusted.softmax(-1)
    log_sum = adjusted.amax(-1, keepdim=True) - shares.amax(-1, keepdim=True).log()
    column, is_target = _place_in_block(targets, logits.shape[1])
    shares.scatter_(1, column, shares.gather(1, column) * ~is_target)
    if head.cap:
        shares *= _slope(adjusted, head)
    return shares.to(logits.dtype), log_sum, torch.where(is_target, adjusted.gather(1, column), 0)


@dataclass
class ChunkedLoss:
    head: Head
    chunk_tokens: int
    softmax: Callable[[torch.Tensor, torch.Tensor, Head], tuple[torch.Tensor, ...]] = field(default=softmax_of_block)

    def __call__(
        self, hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor, scale: float, *, count_correct: bool
    ) -> Loss:
        if torch.is_grad_enabled():
            scaled, summed = _WithGradient.apply(hidden, weight, targets, scale, self)
            return Loss(scaled, summed, None)
        blocks = _blocks(weight)
        scores = [self._score(rows, blocks, wanted, count_correct) for rows, wanted in self.chunks(hidden, targets)]
        summed, correct = (torch.cat(column).sum() for column in zip(*scores, strict=True))
        return Loss(summed * scale, summed.detach(), correct if count_correct else None)

    def chunks(self, hidden: torch.Tensor, targets: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
        count = -(-len(targets) // self.chunk_tokens)
        return list(zip(hidden.tensor_split(count), targets[:, None].tensor_split(count), strict=True))

    def _score(
        self, rows: torch.Tensor, blocks: tuple[torch.Tensor, ...], targets: torch.Tensor, count_correct: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's loss and whether it is right, in operations that forward-mode derivatives pass through."""
        log_sums, picked, highest = [], [], []
        for number, block in enumerate(blocks):
            adjusted = _adjusted(rows @ block.T, self.head)
            column, is_target = _place_in_block(targets - number * len(blocks[0]), len(block))
            log_sums.append(adjusted.logsumexp(-1))
            picked.append(torch.where(is_target, adjusted.gather(1, column), 0)[:, 0])
            highest.append(adjusted.amax(-1) if count_correct else picked[-1])
        target = torch.stack(picked).sum(0)
        return torch.stack(log_sums).logsumexp(0) - target, target >= torch.stack(highest).amax(0)

    def backpropagate(
        self, rows: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor, scale: float, total: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's loss and gradient. The weight's gradient is added to `total`."""
        blocks, scale = _blocks(weight), scale * self.head.scale
        parts = [
            self.softmax(product(rows, block.T), targets - number * len(blocks[0]), self.head)
            for number, block in enumerate(blocks)
        ]
        shares, log_sums, picked = zip(*parts, strict=True)
        log_sum, target = torch.stack(log_sums).logsumexp(0), torch.stack(picked).sum(0)
        # The target's term, p - 1, is kept in fp32: in 16 bits it would drown in the rounding of p.
        miss = torch.expm1(target - log_sum) * _slope(target, self.head) * scale
        gradient, wide_rows = miss * weight[targets[:, 0]], rows.float()
        places = _blocks(total) if total is not None else [None] * len(blocks)
        for block, share, own_log_sum, place in zip(blocks, shares, log_sums, places, strict=True):
            # A block's softmax becomes the whole one by a factor a row, which goes on the small operand.
            factor = (own_log_sum - log_sum).exp() * scale
            gradient.addcmul_(product(share, block), factor)
            if place is not None:
                add_product(place, share.T, (wide_rows * factor).to(rows.dtype))
        if total is not None:
            total.index_add_(0, targets[:, 0], miss * wide_rows)
        return log_sum - target, gradient.to(rows.dtype)


class _WithGradient(torch.autograd.Function):
    """Forms both gradients while a chunk's logits are at hand. The scale is in them, so backward only hands them on."""

    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor, scale: float, loss: ChunkedLoss
    ) -> tuple[torch.Tensor, torch.Tensor]:
        total = gradient_sum_of(weight)
        own_total = torch.zeros_like(weight, dtype=torch.float32) if weight.requires_grad and total is None else None
        total = own_total if total is None else total
        results = [
            loss.backpropagate(rows, weight, wanted, scale, total) for rows, wanted in loss.chunks(hidden, targets)
        ]
        losses, gradient = (torch.cat(column) for column in zip(*results, strict=True))
        ctx.save_for_backward(gradient, None if own_total is None else own_total.to(weight.dtype))
        summed = losses.sum()
        ctx.mark_non_differentiable(summed)
        return summed * scale, summed

    @staticmethod
    def backward(ctx: Any, *_: Any) -> tuple[Any, ...]:
        return *ctx.saved_tensors, None, None, None
