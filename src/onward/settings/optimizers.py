"""The optimizers. To add one of torch.optim, add its entry: the flag, its help and the planner follow from it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class OptimizerKind:
    torch_name: str | None  # None where torch has no such optimizer
    options: Callable[[Any], dict[str, Any]] = lambda settings: {}  # other than the learning rate and the weight decay
    fused: Literal["always", "unsharded", "never"] = "never"  # where torch has that kernel
    has_state: bool = True
    hidden_only: bool = False  # it updates the blocks' 2D weights, and AdamW updates the rest
    remark: str = ""
    blockwise_name: str | None = None  # in onward.optim.blockwise, which can update bf16 weights that have no master
    spellings: tuple[str, ...] = ()  # its names in Trainer, TRL and Axolotl


def _adam_options(settings: Any) -> dict[str, Any]:
    return {"betas": (settings.adam_beta1, settings.adam_beta2), "eps": settings.adam_epsilon}


DEFAULT = "adamw"
OPTIMIZERS = {
    "adamw": OptimizerKind("AdamW", _adam_options, fused="always", blockwise_name="AdamW"),
    "adamw_8bit": OptimizerKind(
        None,
        _adam_options,
        remark="keeps AdamW's moments in 8 bits, and may be spelt `adamw_bnb_8bit` or `paged_adamw_8bit`",
        blockwise_name="AdamW8bit",
        spellings=("adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit"),
    ),
    "sgd": OptimizerKind("SGD", fused="unsharded", has_state=False, remark="has no momentum", blockwise_name="SGD"),
    "muon": OptimizerKind(
        "Muon",
        lambda settings: {"adjust_lr_fn": "match_rms_adamw"},  # so that it shares the learning rate with AdamW
        hidden_only=True,
        remark="applies Muon to the 2D weights of the transformer blocks, and AdamW to all other parameters",
    ),
}
REMARKS = " ".join(f"`{name}` {kind.remark}." for name, kind in OPTIMIZERS.items() if kind.remark)


def own_name(name: Any) -> Any:
    """A run stores this name, so another spelling of the same optimizer is no change."""
    return next((own for own, kind in OPTIMIZERS.items() if name in kind.spellings), name)
