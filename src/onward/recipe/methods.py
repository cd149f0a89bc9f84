"""The gradient method that the settings name."""

from onward.core.protocols import Method, Objective, Weights
from onward.core.world import World
from onward.methods.backprop import Backprop
from onward.settings.schema import Settings


def make_method(objective: Objective, weights: Weights, settings: Settings, world: World) -> Method:
    return Backprop(objective, weights, world)
