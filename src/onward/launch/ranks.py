"""Joins this process to its job's other ranks."""

import contextlib
from collections.abc import Iterator

import torch.distributed as dist

from onward import console
from onward.core.world import World, join_ranks
from onward.errors import InputError
from onward.launch.switches import prepare_cuda
from onward.plan.hardware import choose_device, require_present
from onward.recipe.inputs import Inputs
from onward.settings.schema import Settings
from onward.store.changes import differences

# These may differ between the machines of one job.
_LOCAL_KEYS = {"model", "tokenizer", "data", "eval_data", "chat_template", "output_dir", "node_rank", "nproc_per_node"}


@contextlib.contextmanager
def joined_world(settings: Settings) -> Iterator[World]:
    device, _ = choose_device(settings)
    require_present(device)
    if device == "cuda":
        prepare_cuda(deterministic=settings.deterministic)
    joined = join_ranks(use_cuda=device == "cuda")
    world = World()
    with console.silenced(not world.is_first):
        yield world
    if joined:  # after an error the other ranks may be gone, and this would wait for them
        dist.destroy_process_group()


def check_agreement(world: World, inputs: Inputs) -> None:
    if world.size == 1:
        return
    mine = inputs.settings.model_dump(mode="json", exclude={*_LOCAL_KEYS, "rdzv_endpoint"}) | inputs.data.fingerprints
    mine |= {"model": inputs.blueprint.files.checksum(with_weights=False), "tokens": inputs.data.source.fingerprint}
    first, *others = world.gather(mine)
    for rank, theirs in enumerate(others, start=1):
        for key, change in differences(first, theirs).items():
            raise InputError(
                f"The ranks disagree on {key}: rank 0 has {change.old}, and rank {rank} has {change.new}.",
                "Start every rank with the same settings, model and data.",
            )
