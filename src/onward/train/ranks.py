"""Joins this process to its job's other ranks."""

import contextlib
import socket
from collections.abc import Iterator

import torch
import torch.distributed as dist

from onward import console
from onward.checkpoint.changes import differences
from onward.distributed.world import World, join_ranks
from onward.errors import InputError
from onward.logs.trackers import require_trackers
from onward.planner.hardware import choose_device, require_present, warn_of_unused_gpu
from onward.recipe.inputs import Inputs
from onward.settings.code import code_fingerprints
from onward.settings.schema import Settings, keys_tagged
from onward.stages import stage
from onward.train.torch_switches import deterministic_cuda_libraries, threads_within_quota


@contextlib.contextmanager
def joined_world(settings: Settings) -> Iterator[World]:
    device, _ = choose_device(settings)
    require_present(device)
    require_trackers(settings.report_to)
    is_strict = device == "cuda" and settings.deterministic
    with deterministic_cuda_libraries() if is_strict else contextlib.nullcontext(), _joined(device) as world:
        if world.is_first:
            warn_of_unused_gpu(settings, device)
        yield world


@contextlib.contextmanager
def _joined(device: str) -> Iterator[World]:
    with stage("Waiting for the other ranks"):
        joined = join_ranks(use_cuda=device == "cuda")
    world = World()
    if world.size > 1 and device == "mps":
        raise InputError("MPS has no collectives, so it runs one rank.", "Start one process, or set device: cpu.")
    if world.size > 1:
        check_own_gpus(world, str(torch.cuda.get_device_properties().uuid) if device == "cuda" else None)
    with console.silenced(not world.is_first), threads_within_quota():
        yield world
    if joined:  # after an error the other ranks may be gone, and this would wait for them
        dist.destroy_process_group()


def check_own_gpus(world: World, gpu: str | None) -> None:
    """By identity, since a scheduler may show each rank one GPU as number 0. NCCL would fail much less clearly."""
    owners: dict[tuple[str, str | None], int] = {}
    for rank, (host, its_gpu) in enumerate(world.gather((socket.gethostname(), gpu))):
        if its_gpu and (owner := owners.setdefault((host, its_gpu), rank)) != rank:
            raise InputError(
                f"Ranks {owner} and {rank} would share one GPU of {host}: there are more ranks than GPUs.",
                "Start at most one rank for each GPU, and check CUDA_VISIBLE_DEVICES.",
            )


def check_agreement(world: World, inputs: Inputs) -> None:
    if world.size == 1:
        return
    may_differ = keys_tagged("path") | keys_tagged("machine")
    mine = inputs.settings.model_dump(mode="json", exclude=set(may_differ)) | inputs.data.fingerprints
    mine |= {"model": inputs.model_spec.files.checksum(with_weights=False), "tokens": inputs.data.source.fingerprint}
    mine |= code_fingerprints(inputs.settings)
    first, *others = world.gather(mine)
    for rank, theirs in enumerate(others, start=1):
        for key, change in differences(first, theirs).items():
            raise InputError(
                f"The ranks disagree on {key}: rank 0 has {change.old}, and rank {rank} has {change.new}.",
                "Start every rank with the same settings, model and data.",
            )
