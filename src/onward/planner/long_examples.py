"""When the planner may offload activations and tile the MLPs, its two last resorts for a long example."""

import math

from onward.console import format_bytes
from onward.errors import InputError
from onward.memory import limits
from onward.models.fast.tiled_mlp import TILES, dense_mlps
from onward.models.loading import transformer_blocks
from onward.planner import hardware
from onward.planner.peak_memory import MemoryEstimator
from onward.recipe.runtime_config import RuntimeConfig
from onward.settings.schema import Settings

LABELS = {"offload_activations": "Offloaded", "tiled_mlp": "Tiled MLP"}

_LONG_EXAMPLE = 2048  # tokens; below it, tiles save little beside the weights
_HOST_SHARE = 0.5  # pinned memory cannot be swapped or reclaimed


def offload_options(estimator: MemoryEstimator, base: RuntimeConfig) -> list[bool]:
    wanted = estimator.inputs.settings.offload_activations
    if wanted != "auto":
        return [wanted]
    return [False, True] if base.device == "cuda" and not estimator.is_forward_only else [False]


def host_room(settings: Settings, ranks: int) -> float:
    """The bytes that `auto` may offload for each rank. A plan for another machine cannot know its host."""
    if settings.offload_activations is True or not hardware.is_present("cuda"):
        return math.inf
    return _HOST_SHARE * limits.less_margin(limits.host_total()) / hardware.local_ranks(settings, ranks)


def tiling_options(estimator: MemoryEstimator, base: RuntimeConfig) -> list[bool]:
    wanted, longest = estimator.inputs.settings.tiled_mlp, estimator.batch_shapes.fullest(1)[0].tokens
    if wanted is False or (wanted == "auto" and longest < _LONG_EXAMPLE):
        return [False]
    if base.fast_path and dense_mlps(transformer_blocks(estimator.skeleton)):
        return [True] if wanted is True else [False, True]
    if wanted is True:
        obstacle = "the model has no dense MLP" if base.fast_path else "this job does not take the fast path"
        raise InputError(f"tiled_mlp: true is not possible, because {obstacle}.", "Use tiled_mlp: auto.")
    return [False]


def reasons(settings: Settings, choices: RuntimeConfig, offloaded: int) -> dict[str, str]:
    """Only of those that are in use."""

    def why(setting: object) -> str:
        return "as set" if setting is True else "to fit the budget"

    found = {}
    if choices.offload_activations:
        inputs = f"{format_bytes(offloaded)} of the recomputed blocks' inputs wait in host memory"
        what = inputs if choices.device == "cuda" else "nothing is saved, since this device's memory is the host's"
        found["offload_activations"] = f"{what} ({why(settings.offload_activations)})"
    if choices.tiled_mlp:
        found["tiled_mlp"] = f"each MLP takes a micro-batch in up to {TILES} tiles ({why(settings.tiled_mlp)})"
    return found
