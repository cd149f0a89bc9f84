"""The routers' load-balancing loss, for each document of a forest as transformers gives it to that document alone."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from onward.engine.examples import paths_of, starts_of
from onward.models.collate import PackedBatch, send
from onward.models.fast.architectures import NotServed, is_fused_experts
from onward.models.sharing.batch import Forest

_BYTES_PER_LOGIT = 16  # a logit, its place in the stack, its probability, and one more tensor of their size


def bytes_per_token(model: Any) -> int:
    return _BYTES_PER_LOGIT * sum(len(module.down_proj) for module in model.modules() if is_fused_experts(module))


@dataclass(frozen=True)
class RouterLoss:
    coefficient: float
    experts_per_token: int

    @classmethod
    def of(cls, model: Any) -> "RouterLoss | None":
        """Some architectures only report their routers' logits, and have no such loss."""
        config = model.config.get_text_config()
        has_loss = hasattr(sys.modules[type(model).__module__], "load_balancing_loss_func")
        if not (has_loss and getattr(config, "output_router_logits", False)):
            return None
        if not (hasattr(config, "router_aux_loss_coef") and hasattr(config, "num_experts_per_tok")):
            raise NotServed("the fast path does not implement the loss of this model's routers")
        return cls(config.router_aux_loss_coef, config.num_experts_per_tok)

    def loads(self, router_logits: tuple[torch.Tensor, ...]) -> torch.Tensor:
        """A row for each token: each expert's probability and then whether it was chosen, as means over the layers."""
        probabilities = torch.stack(router_logits).flatten(1, -2).softmax(-1, dtype=torch.float32)
        top = probabilities.detach().topk(self.experts_per_token, sorted=False).indices
        chosen = torch.zeros_like(probabilities).scatter_(-1, top, 1.0)
        return torch.cat([probabilities.sum(0), chosen.sum(0)], dim=1) / len(router_logits)

    def total(self, loads: torch.Tensor, forest: Forest, batch: PackedBatch) -> torch.Tensor:
        """Each document's loss times its targets. A shared token counts in every document that has it."""
        targets = np.array(batch.segment_targets, dtype=np.float32)
        members = _tokens_up_to(forest, np.array(forest.ends)[targets > 0])
        weights = self.coefficient * targets[targets > 0] / members.sum(1, dtype=np.float32) ** 2
        members, weights = (send(torch.tensor(array), loads.device) for array in (members, weights))
        probabilities, chosen = (members.float() @ loads).chunk(2, dim=1)
        total: torch.Tensor = (weights * (probabilities * chosen).sum(1)).sum() * chosen.shape[1]
        return total


def _tokens_up_to(forest: Forest, ends: np.ndarray) -> Any:
    """For each of these tokens, a row that marks it and those before it on its path."""
    starts, paths = starts_of(forest.lengths), paths_of(forest.parents)
    marks = np.zeros((len(ends), starts[-1]), dtype=bool)
    for row, end, last in zip(marks, ends, np.searchsorted(starts, ends, side="right") - 1, strict=True):
        for segment in paths[last]:
            row[starts[segment] : end + 1 if segment == last else starts[segment + 1]] = True
    return marks
