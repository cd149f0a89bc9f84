"""The one place that knows the order: load, LoRA, fast path, shard, precision, recomputation, optimizer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from onward.core import randomness
from onward.core.protocols import Method
from onward.core.seeds import derive_seed
from onward.core.world import World
from onward.models.fast.objective import FastLanguageModel
from onward.models.loading import Blueprint, freeze_other_modalities, quiet_transformers, transformer_blocks
from onward.models.lora import add_lora
from onward.models.recompute import recompute_blocks
from onward.models.stock import Classifier, StockLanguageModel
from onward.models.weights import TrainedWeights
from onward.recipe.choices import Choices
from onward.recipe.methods import make_method
from onward.recipe.optimizers import Optimizers
from onward.settings.schema import Settings


@dataclass(frozen=True)
class Learner:
    objective: Any  # a module that is an Objective
    weights: TrainedWeights
    optimizers: Optimizers
    method: Method
    new_weights: list[str]  # those that the model's files lack


def build(
    blueprint: Blueprint, settings: Settings, choices: Choices, world: World, trained: Sequence[str] | None = None
) -> Learner:
    """`trained` names the parameters that a stored run trains, whatever this version would choose."""
    randomness.seed_all(derive_seed(settings.seed, "weights"))
    with quiet_transformers():
        if choices.parallel == "fsdp":
            return _build_sharded(blueprint, settings, choices, world, trained)
        model, new_weights = _load(blueprint, settings, choices)
        return assemble(model, new_weights, settings, choices, world, choices.torch_device, trained)


def frozen_dtype(settings: Settings, choices: Choices) -> torch.dtype:
    """The type to load in. Under LoRA the loaded weights are frozen, and get no fp32 master."""
    return choices.dtype if settings.lora_rank else torch.float32


def _load(blueprint: Blueprint, settings: Settings, choices: Choices) -> tuple[Any, list[str]]:
    if settings.from_scratch:
        return blueprint.random(), []
    in_4bit_on = choices.torch_device if settings.load_in_4bit else None
    return blueprint.pretrained(frozen_dtype(settings, choices), in_4bit_on=in_4bit_on)


def assemble(
    model: Any,
    new_weights: list[str],
    settings: Settings,
    choices: Choices,
    world: World,
    device: torch.device,
    trained: Sequence[str] | None = None,
) -> Learner:
    """All but the loading, so that the planner can size the same objects on a model without memory."""
    named, objective = _adapt(model, new_weights, settings, choices, trained)
    if not settings.load_in_4bit:  # which has placed it already
        objective.to(device)
    return _learner(named, objective, new_weights, settings, choices, world)


def _build_sharded(
    blueprint: Blueprint, settings: Settings, choices: Choices, world: World, trained: Sequence[str] | None
) -> Learner:
    from onward.recipe import sharding  # FSDP takes a second to import

    hollow = world.each_own(lambda: sharding.load_hollow(blueprint, settings, frozen_dtype(settings, choices), world))
    named, objective = _adapt(hollow.model, hollow.new_weights, settings, choices, trained)
    sharding.shard(objective, transformer_blocks(hollow.model), hollow, choices, world)
    learner = _learner(named, objective, hollow.new_weights, settings, choices, world)
    if isinstance(objective, StockLanguageModel):
        by_document = sharding.BackwardByDocument(objective, world)
        return replace(learner, method=make_method(by_document, learner.weights, settings, world))
    return learner


def _adapt(
    model: Any, new_weights: list[str], settings: Settings, choices: Choices, trained: Sequence[str] | None
) -> tuple[Any, Any]:
    """The module whose names the checkpoints use, and the objective."""
    freeze_other_modalities(model)
    named = add_lora(model, settings, new_weights, trained) if settings.lora_rank else model
    parameters, wanted = dict(named.named_parameters()), set(trained or ())
    if wanted and wanted <= parameters.keys():  # otherwise the checkpoint does not fit, and restoring it says so
        for name, parameter in parameters.items():
            parameter.requires_grad_(name in wanted)
    return named, _objective(model, settings, choices).train()


def _learner(
    named: Any, objective: Any, new_weights: list[str], settings: Settings, choices: Choices, world: World
) -> Learner:
    blocks = transformer_blocks(objective.model)
    weights = TrainedWeights(named, choices.dtype, copy_frozen=not settings.lora_rank)
    recompute_blocks(blocks, choices.recomputed_blocks)
    in_blocks = {parameter for block in blocks for parameter in block.parameters()}
    hidden = {name for name, parameter in named.named_parameters() if parameter in in_blocks and parameter.dim() == 2}
    optimizers = Optimizers(weights.masters, hidden, settings)
    return Learner(objective, weights, optimizers, make_method(objective, weights, settings, world), new_weights)


def _objective(model: Any, settings: Settings, choices: Choices) -> torch.nn.Module:
    if settings.task == "classify":
        return Classifier(model)
    if not choices.fast_path:
        return StockLanguageModel(model)
    return FastLanguageModel(model, choices.loss_chunk_tokens, compiled=choices.compile)
