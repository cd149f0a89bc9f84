"""The optimizer that the settings name, over a model's weights."""

from collections.abc import Mapping, Set
from typing import Any

import torch
from torch import nn

from onward import compat
from onward.distributed.dtensor import is_sharded, local_part
from onward.models.name_patterns import matches
from onward.models.token_rows import names_trained_rows
from onward.optim import blockwise
from onward.settings.optimizers import DEFAULT, OPTIMIZERS, OptimizerKind
from onward.settings.schema import Settings

Parameters = Mapping[str, nn.Parameter]

MAIN = "optimizer"
STATE_NAMES = (MAIN, *(name for name, kind in OPTIMIZERS.items() if kind.hidden_only))


# An adapter's matrices start at zero, but an untrained token's row has far to go, and at their learning rate a short
# run ends before the model writes the token. Adam's step moves a logit in proportion to the row's width.
_ROW_LEARNING_WIDTH, _MOST_ROW_FACTOR = 8192, 16.0


def _groups(parameters: Parameters, settings: Settings, *, is_adam: bool) -> list[dict[str, Any]]:
    rows = [p for name, p in parameters.items() if names_trained_rows(name)]
    parameters = {name: p for name, p in parameters.items() if not names_trained_rows(name)}
    matrices = [p for name, p in parameters.items() if _decays(name, p, settings)]
    rest = [p for name, p in parameters.items() if not _decays(name, p, settings)]
    groups = [{"params": matrices, "weight_decay": settings.weight_decay}, {"params": rest, "weight_decay": 0.0}]
    if rows:
        is_faster = is_adam and settings.gradient_method == "bp"
        factor = min(_MOST_ROW_FACTOR, max(1.0, _ROW_LEARNING_WIDTH / rows[0].shape[1])) if is_faster else 1.0
        groups.append({"params": rows, "weight_decay": 0.0, "lr_factor": factor})
    return [group for group in groups if group["params"]]


def _decays(name: str, parameter: nn.Parameter, settings: Settings) -> bool:
    is_spared = name.endswith(("bias", "norm.weight")) or matches(name, settings.weight_decay_exclude)
    return parameter.dim() > 1 and not is_spared


def _make(kind: OptimizerKind, parameters: Parameters, settings: Settings, compiled: bool) -> torch.optim.Optimizer:
    options = kind.options(settings)
    groups = _groups(parameters, settings, is_adam="betas" in options)
    if settings.updates_blockwise:
        names: dict[torch.Tensor, str] = {parameter: name for name, parameter in parameters.items()}
        own: type[blockwise.BlockwiseOptimizer] = getattr(blockwise, str(kind.blockwise_name))
        return own(groups, options, names, settings.seed, compiled=compiled)
    if kind.fused != "never":
        options["fused"] = kind.fused == "always" or not any(map(is_sharded, parameters.values()))
    optimizer: torch.optim.Optimizer = getattr(torch.optim, str(kind.torch_name))(groups, **options)
    return optimizer


class Optimizers:
    """One optimizer, or several that share the weights between them. `hidden` names the blocks' matrices."""

    def __init__(self, parameters: Parameters, hidden: Set[str], settings: Settings, *, compiled: bool = False) -> None:
        kind = settings.optimizer_kind
        hidden = {name for name in hidden if not matches(name, settings.weight_decay_exclude)}
        matrices = {name: weight for name, weight in parameters.items() if kind.hidden_only and name in hidden}
        rest = {name: weight for name, weight in parameters.items() if name not in matrices}
        self.by_name: dict[str, torch.optim.Optimizer] = {}  # by the name of its state in a checkpoint
        if rest:
            self.by_name[MAIN] = _make(OPTIMIZERS[DEFAULT] if kind.hidden_only else kind, rest, settings, compiled)
        if matrices:
            self.by_name[settings.optimizer] = _make(kind, matrices, settings, compiled)
        self._configured = {name: [dict(group) for group in o.param_groups] for name, o in self.by_name.items()}

    def reconfigure(self) -> None:
        """A checkpoint brings the old settings along, but an accepted change is to take effect."""
        for name, optimizer in self.by_name.items():
            for group, configured in zip(optimizer.param_groups, self._configured[name], strict=True):
                group.update(configured)
            if optimizer.defaults.get("fused"):  # under pure_bf16, the steps were counted on the host
                for parameter, state in optimizer.state.items():
                    state.update({key: value.to(parameter.device) for key, value in state.items() if key == "step"})

    def step(self, learning_rate: float, gradient_factor: float) -> None:
        for optimizer in self.by_name.values():
            gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
            if not gradients:
                continue
            for group in optimizer.param_groups:
                group["lr"] = learning_rate * group.get("lr_factor", 1.0)
            if isinstance(optimizer, blockwise.BlockwiseOptimizer):
                optimizer.step(gradient_factor)
                continue
            divisor = None
            if gradient_factor != 1 and optimizer.defaults.get("fused") and _takes_divisor(gradients[0]):
                # The fused kernel clips in its own sweep over the weights, by the hook made for loss scaling.
                divisor = torch.full((), 1 / gradient_factor, device=gradients[0].device)
            elif gradient_factor != 1:
                compat.multiply_each_([local_part(gradient)[0] for gradient in gradients], gradient_factor)
            compat.divide_gradients_within_step(optimizer, divisor)
            optimizer.step()


def _takes_divisor(gradient: torch.Tensor) -> bool:
    return gradient.device.type != "mps" and not is_sharded(gradient)
