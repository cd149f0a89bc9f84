"""The gradient method that the settings name."""

from typing import Any

from onward.distributed.world import World
from onward.engine.protocols import Method, Weights
from onward.methods.backprop import Backprop
from onward.methods.directions import Directions, padding_rows
from onward.methods.forward_mode import ForwardMode
from onward.methods.forward_only import holds_values
from onward.methods.zeroth_order import ZerothOrder
from onward.models.sharing.carried import PrefixGradients
from onward.settings.schema import Settings


def make_method(
    objective: Any, weights: Weights, settings: Settings, world: World, prefix_gradients: PrefixGradients | None = None
) -> Method:
    """`objective` is a module that is an Objective."""
    if settings.gradient_method == "bp":
        return Backprop(objective, weights, world, prefix_gradients)
    directions = Directions(
        settings.seed, settings.directions, weights.masters, padding_rows(objective, weights.masters)
    )
    in_groups = not settings.optimizer_kind.has_state
    if settings.gradient_method == "zo":
        return ZerothOrder(objective, directions, world, settings.zo_epsilon, in_groups=in_groups)
    method = ForwardMode(objective, directions, world, in_groups=in_groups)
    if holds_values(weight := next(iter(weights.masters.values()))):
        lengths = [min(length, settings.max_length or length) for length in (4, 3)]
        method.check(objective.collate(objective.task.made_up(lengths, 1.0)).to(weight.device))
    return method
