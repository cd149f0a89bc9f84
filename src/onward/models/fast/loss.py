"""The output layer and cross-entropy, on supervised positions only and in chunks, so full logits never exist."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from onward.core.protocols import Loss
from onward.models.fast.architectures import Head
from onward.models.fast.products import add_product, product
from onward.models.weights import gradient_sum_of

_CACHED_LOGITS = 2**20  # as many as a CPU's cache holds in fp32


def _adjusted(logits: torch.Tensor, head: Head) -> torch.Tensor:
    logits = logits.float() if head.scale == 1 else logits.float() * head.scale
    return torch.tanh(logits / head.cap) * head.cap if head.cap else logits


def gradient_in_place(logits: torch.Tensor, targets: torch.Tensor, scale: Any, head: Head) -> torch.Tensor:
    """Replaces logits by the gradient of `scale` times their summed loss, and returns each row's loss."""
    adjusted = _adjusted(logits, head)
    log_probabilities = adjusted.log_softmax(-1)
    losses = -log_probabilities.gather(1, targets[:, None])
    gradient = log_probabilities.exp_().scatter_(1, targets[:, None], torch.expm1(-losses))
    if head.cap:
        gradient *= 1 - (adjusted / head.cap).square()
    logits.copy_(gradient.mul_(scale * head.scale))
    return losses[:, 0]


def _cached_rows(logits: torch.Tensor) -> int:
    return max(2, _CACHED_LOGITS // logits.shape[1]) if logits.device.type == "cpu" else len(logits)


@dataclass
class ChunkedLoss:
    head: Head
    chunk_tokens: int

    def __call__(
        self, hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor, scale: float, *, count_correct: bool
    ) -> Loss:
        chunks = -(-len(targets) // self.chunk_tokens)
        if torch.is_grad_enabled():
            scaled, summed = _WithGradient.apply(hidden, weight, targets, scale, chunks, self)
            return Loss(scaled, summed, None)
        losses, hits = [], []
        for rows, wanted in zip(hidden.tensor_split(chunks), targets.tensor_split(chunks), strict=True):
            logits = product(rows, weight.T)
            for block, answers in zip(logits.split(count := _cached_rows(logits)), wanted.split(count), strict=True):
                adjusted = _adjusted(block, self.head)
                losses.append(functional.cross_entropy(adjusted, answers, reduction="none"))
                hits += [adjusted.argmax(-1) == answers] if count_correct else []
            del logits, block
        summed = torch.cat(losses).sum()
        return Loss(summed * scale, summed.detach(), torch.cat(hits).sum() if count_correct else None)

    def turn_into_gradient(self, logits: torch.Tensor, targets: torch.Tensor, scale: float) -> torch.Tensor:
        count = _cached_rows(logits)
        blocks = zip(logits.split(count), targets.split(count), strict=True)
        return torch.cat([gradient_in_place(block, answers, scale, self.head) for block, answers in blocks])


class _WithGradient(torch.autograd.Function):
    """Forms both gradients while a chunk's logits are at hand. The scale is in them, so backward only hands them on."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        targets: torch.Tensor,
        scale: float,
        chunks: int,
        loss: ChunkedLoss,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        total = gradient_sum_of(weight)
        own_total = torch.zeros_like(weight, dtype=torch.float32) if weight.requires_grad and total is None else None
        total = own_total if total is None else total
        losses, gradients = [], []
        for rows, wanted in zip(hidden.tensor_split(chunks), targets.tensor_split(chunks), strict=True):
            logits = product(rows, weight.T)
            losses.append(loss.turn_into_gradient(logits, wanted, scale))
            gradients.append(product(logits, weight))
            if total is not None:
                add_product(total, logits.T, rows)
            del logits
        ctx.save_for_backward(torch.cat(gradients), None if own_total is None else own_total.to(weight.dtype))
        summed = torch.cat(losses).sum()
        ctx.mark_non_differentiable(summed)
        return summed * scale, summed

    @staticmethod
    def backward(ctx: Any, *_: Any) -> tuple[Any, ...]:
        return *ctx.saved_tensors, None, None, None, None
