"""One rank of two, under FSDP. torch's fake process group stands in for the other: it moves no data, but sizes hold."""

import csv

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from onward.memory.flops import FlopCounter
from onward.memory.tracer import MemoryTracer

LAYER_BYTES = 4 * 256 * 256


@pytest.fixture
def mesh():
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    yield init_device_mesh("cpu", (2,))
    dist.destroy_process_group()


def test_a_rank_holds_its_shards_and_only_the_layer_at_work_whole(mesh, tmp_path):
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(4)))
    for unit in (*model, model):
        fully_shard(unit, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    with MemoryTracer(model, optimizer) as tracer:
        model(torch.ones(2, 256)).sum().backward()
        optimizer.step()
    tracer.write(tmp_path)
    with (tmp_path / "memory_trace.rank1.csv").open() as file:
        rows = list(csv.DictReader(file))
    shards = 4 * LAYER_BYTES // 2
    assert {int(row["weights"]) for row in rows if row["operation"] == "mm"} == {shards + LAYER_BYTES}
    at_the_end = [int(rows[-1][kind]) for kind in ("weights", "gradients", "optimizer")]
    assert at_the_end == [shards, shards, 2 * shards + 4 * 4]


def test_flops_are_those_of_the_local_part(mesh):
    rows = DTensor.from_local(torch.ones(3, 5), mesh, [Shard(0)])
    weight = DTensor.from_local(torch.ones(5, 7), mesh, [Replicate()])
    with FlopCounter() as counter:
        rows @ weight
    assert counter.total == 2 * 3 * 5 * 7
