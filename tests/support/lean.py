"""For the tests of the blockwise optimizers."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import onward
from onward.checkpoint.manifest import Checkpoint
from onward.checkpoint.state_files import CheckpointReader
from onward.distributed.world import World, join_ranks
from onward.optim.blockwise import AdamW8bit
from support import tiny


def optimizer_steps(run):
    reader = CheckpointReader(Checkpoint.at(run, tiny.record(run)["step"]))
    return {int(state["step"]) for state in reader.state("optimizer")["state"].values()}


def train_whole_and_stopped(settings, folder):
    """Three launches in one process, which imports peft and bitsandbytes only once."""
    join_ranks(use_cuda=False)
    onward.train(**settings, output_dir=folder / "whole")
    statuses = [onward.train(**settings, output_dir=folder / "stopped", stop_at_step=1).status for _ in range(2)]
    assert statuses == ["stopped", "complete"]


def same_bits_whole_and_sharded():
    """Each rank trains a replica and a shard. Shards are uneven, and one is empty."""
    join_ranks(use_cuda=False)
    world = World()
    mesh = init_device_mesh("cpu", (world.size,))
    torch.manual_seed(world.rank)  # which the rounding must not use

    def trained(place):
        generator = torch.Generator().manual_seed(0)

        def draw(shape):
            return place(torch.randn(shape, generator=generator).bfloat16())

        weights = [nn.Parameter(draw(shape)) for shape in [(37, 600), (2, 35), (35,), (4, 3, 16)]]
        names = {weight: str(number) for number, weight in enumerate(weights)}
        optimizer = AdamW8bit(weights, {"betas": (0.9, 0.99), "eps": 1e-8, "lr": 1e-3}, names, 0, compiled=False)
        for _ in range(5):
            for weight in weights:
                weight.grad = draw(weight.shape)
            optimizer.step(0.7)
        tensors = [*weights, *(value for weight in weights for value in optimizer.state[weight].values())]
        return [
            (tensor.float().full_tensor() if hasattr(tensor, "placements") else tensor).tolist() for tensor in tensors
        ]

    replica = trained(lambda tensor: tensor)
    assert world.gather(replica) == [replica] * world.size
    assert trained(lambda tensor: distribute_tensor(tensor, mesh, [Shard(0)])) == replica
