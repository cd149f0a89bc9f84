"""The optimizers. To add one of torch.optim, add its entry: the flag, its help and the planner follow from it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class OptimizerKind:
    torch_name: str
    options: Callable[[Any], dict[str, Any]] = lambda settings: {}  # other than the learning rate and the weight decay
    fused: Literal["always", "unsharded", "never"] = "never"  # where torch has that kernel
    has_state: bool = True
    hidden_only: bool = False  # it updates the blocks' 2D weights, and AdamW updates the rest
    remark: str = ""


DEFAULT = "adamw"
OPTIMIZERS = {
    "adamw": OptimizerKind(
        "AdamW",
        lambda settings: {"betas": (settings.adam_beta1, settings.adam_beta2), "eps": settings.adam_epsilon},
        fused="always",
    ),
    "sgd": OptimizerKind("SGD", fused="unsharded", has_state=False, remark="has no momentum"),
    "muon": OptimizerKind(
        "Muon",
        lambda settings: {"adjust_lr_fn": "match_rms_adamw"},  # so that it shares the learning rate with AdamW
        hidden_only=True,
        remark="applies Muon to the 2D weights of the transformer blocks, and AdamW to all other parameters",
    ),
}
REMARKS = " ".join(f"`{name}` {kind.remark}." for name, kind in OPTIMIZERS.items() if kind.remark)
