"""`parallel: fsdp`: the weights and gradients of one process, though no rank ever holds them all."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from onward import console
from onward.core.protocols import Loss
from onward.core.world import World
from onward.models.batches import PackedBatch
from onward.models.loading import Blueprint
from onward.models.lora import whole_modules
from onward.models.stock import StockLanguageModel
from onward.models.streaming import CannotStream, StreamedModel
from onward.parallel import fsdp
from onward.parallel.own_rows import OwnRows
from onward.recipe.choices import Choices
from onward.settings.schema import Settings

_ALWAYS_COPIED = ("classifier", "score")  # by peft, for a classifier


class Hollow(NamedTuple):
    model: Any
    new_weights: list[str]
    fill: Callable[[Iterable[nn.Parameter]], None]  # gives these weights this rank's rows


def load_hollow(blueprint: Blueprint, settings: Settings, dtype: torch.dtype, world: World) -> Hollow:
    rows_of = functools.partial(fsdp.own_rows, world)
    if settings.from_scratch:
        kept = OwnRows(rows_of)
        with kept.constructing():
            return Hollow(blueprint.random(), [], kept.fill)
    try:
        streamed = StreamedModel(blueprint, dtype, rows_of)
    except CannotStream as reason:
        console.warn(f"Every rank loads the whole of {blueprint.files.name} before it is sharded, because {reason}.")
        return Hollow(*blueprint.pretrained(dtype), lambda _: None)
    copied = (*whole_modules(settings, streamed.new_weights), *_ALWAYS_COPIED) if settings.lora_rank else ()
    for name, module in streamed.model.named_modules():
        if name.endswith(copied):  # peft is about to copy it
            streamed.fill(module.parameters())
    return Hollow(streamed.model, streamed.new_weights, streamed.fill)


def shard(objective: nn.Module, blocks: Sequence[nn.Module], hollow: Hollow, choices: Choices, world: World) -> None:
    """The objective is the root unit, since the fast path uses the head's weight outside the model's forward."""
    strict = getattr(hollow.model, "_keep_in_fp32_modules_strict", None) or ()
    delicate = [name for name, _ in hollow.model.named_parameters() if any(re.search(key, name) for key in strict)]
    if delicate and choices.dtype != torch.float32:
        console.warn(
            f"Under fsdp, weights such as {delicate[0]} compute in {choices.precision}; ddp keeps them in fp32."
        )
    fsdp.shard(objective, blocks, world, choices.torch_device, choices.dtype, hollow.fill)
    if isinstance(objective, StockLanguageModel):
        objective.agree_on_calls = lambda calls: world.most(calls)[0]


@dataclass(frozen=True)
class BackwardByDocument:
    """In one backward pass over several calls, autograd would keep every block's whole gradient until the last."""

    objective: StockLanguageModel
    world: World

    def __call__(self, batch: PackedBatch, scale: float) -> Loss:
        documents = list(_documents(batch))
        (calls,) = self.world.most(len(documents))
        for _ in range(calls - len(documents)):
            self.objective(documents[0], 0.0).scaled.backward()
        losses: list[Loss] = []
        for document in documents:
            if losses:  # the last one's is the caller's
                losses[-1].scaled.backward()
            losses.append(self.objective(document, scale))
        return Loss(losses[-1].scaled, torch.stack([loss.summed for loss in losses]).sum(), None)


def _documents(batch: PackedBatch) -> Iterator[PackedBatch]:
    """Those that have targets."""
    tokens = (tensor.split(batch.document_lengths) for tensor in (batch.input_ids, batch.position_ids))
    scored = (tensor.split(batch.document_targets) for tensor in (batch.position_ids[batch.predictors], batch.targets))
    for input_ids, positions, predictors, targets in zip(*tokens, *scored, strict=True):
        if len(targets):
            yield PackedBatch(input_ids, positions, predictors, targets, (len(input_ids),), (len(targets),))
