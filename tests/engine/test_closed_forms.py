"""The codec, the order of examples and the splits, against answers worked out by other means."""

import math
import random
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import onward
from onward.checkpoint.manifest import list_checkpoints
from onward.checkpoint.safetensors_io import DTYPE_CODES
from onward.checkpoint.state_files import CheckpointReader
from onward.engine.microbatch import ByExamples, ByPaddedTokens, ByTokens, without
from onward.engine.sampler import Sampler


def stored(folder, state):
    with onward.Run(folder) as run:
        run.track(state=state)
        list(run.batches([0], batch_size=1))
    return list_checkpoints(folder)[-1]


def test_plain_values_come_back_with_their_types(tmp_path):
    values = [None, True, 2**100, -0.0, 5e-324, math.inf, math.nan, "\ud800é", b"\xff", (1, [2]), {3}, frozenset("a")]
    values += [{1: "a", "1": "b", (2, 3): None}, {"$tensor": "text"}, {}, OrderedDict(b=1, a=2), Counter("aab")]
    values += [defaultdict(list, a=[1]), deque([1], maxlen=2), torch.Size([2]), torch.bfloat16, torch.device("cpu")]
    values += [Path("a/b"), np.float32(0.1), np.bool_(True), np.arange(6, dtype=np.uint16).reshape(2, 3).T]
    assert repr(CheckpointReader(stored(tmp_path, {"values": values})).state("state")["values"]) == repr(values)


def test_tensors_keep_every_bit_and_load_with_the_stock_reader(tmp_path):
    raw = torch.randint(0, 256, (4, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    tensors = {code: (raw % 2 if dtype == torch.bool else raw).view(dtype).T for dtype, code in DTYPE_CODES.items()}
    tensors |= {"empty": torch.zeros(0, 3), "scalar": torch.tensor(-0.0)}
    checkpoint = stored(tmp_path, tensors)
    ours, stock = (
        CheckpointReader(checkpoint).state("state"),
        load_file(checkpoint.path / "tensors-00000-000.safetensors"),
    )
    for key, tensor in tensors.items():
        for loaded in (ours[key], stock[f"state/{key}"]):
            assert (loaded.dtype, loaded.shape) == (tensor.dtype, tensor.shape)
            assert torch.equal(*(each.flatten().contiguous().view(torch.uint8) for each in (loaded, tensor)))


@pytest.mark.parametrize("size", [1, 2, 5, 16, 17, 1000])
def test_each_epoch_is_a_permutation_and_any_window_agrees(size):
    order = Sampler((size,), seed=3)
    epochs, indices = order.draws(0, 3 * size)
    assert epochs.tolist() == [position // size for position in range(3 * size)]
    assert all(sorted(epoch) == list(range(size)) for epoch in indices.reshape(3, size).tolist())
    assert order.draws(size // 2, 2 * size + 1)[1].tolist() == indices[size // 2 : 2 * size + 1].tolist()


def test_the_shuffle_is_even_and_no_two_seeds_share_an_epoch():
    firsts = Counter(int(Sampler((6,), seed).draws(0, 1)[1][0]) for seed in range(1200))
    assert sum((count - 200) ** 2 / 200 for count in firsts.values()) < 20.5  # chi-squared, 5 degrees, p = 0.001
    orders = {tuple(Sampler((30,), seed).draws(30 * e, 30 * e + 30)[1]) for seed in range(5) for e in range(5)}
    assert len(orders) == 25


def test_weighted_sources_keep_their_shares_from_the_start():
    order = Sampler((4, 50, 9), 0, weights=(5, 3, 2))
    sources = np.searchsorted([4, 54], order.draws(0, 500)[1], side="right")
    for source, share in enumerate((0.5, 0.3, 0.2)):
        assert np.abs(np.cumsum(sources == source) - share * np.arange(1, 501)).max() <= 2


@pytest.mark.parametrize("full_steps", [False, True])
def test_counts_of_steps_and_tokens_equal_those_of_walking(full_steps):
    draw = random.Random(0)
    for _ in range(100):
        size, batch, start, target = draw.randint(1, 9), draw.randint(1, 12), draw.randint(0, 20), draw.randint(0, 50)
        order, position, steps = Sampler((size,), 0, full_steps=full_steps), start, 0
        while position < target:
            position, steps = position + (batch if full_steps else min(batch, size - position % size)), steps + 1
        assert order.steps_between(start, target, batch) == steps
        lengths = np.array([draw.randint(1, 5) for _ in range(size)])
        seen = np.cumsum(lengths[order.draws(start, start + 60)[1]])
        assert order.position_after_tokens(start, target + 1, lengths) == start + int((seen <= target).sum()) + 1


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_split_holds_each_example_once_within_its_limit(ranks):
    draw = random.Random(ranks)
    for _ in range(50):
        lengths, most = np.array([draw.randint(1, 40) for _ in range(draw.randint(1, 20))]), draw.randint(1, 90)
        everything, done = list(range(len(lengths))), set(draw.sample(range(len(lengths)), len(lengths) // 2))
        costs = [
            (ByExamples(most), len),
            (ByTokens(most), sum),
            (ByPaddedTokens(most), lambda tokens: len(tokens) * max(tokens)),
        ]
        for split, cost in costs:
            passes = split(lengths.tolist(), ranks)
            groups = [group for row in passes for group in row]
            assert all(len(row) == ranks and any(row) for row in passes)
            assert sorted(place for group in groups for place in group) == everything
            assert all(len(group) < 2 or cost(lengths[group]) <= most for group in groups)
            left = [place for row in without(passes, done) for group in row for place in group]
            assert sorted(left) == sorted(set(everything) - done)
