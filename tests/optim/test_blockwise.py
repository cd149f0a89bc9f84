"""8-bit moments and stochastic rounding, against torch's optimizers and closed forms."""

import pytest
import torch
from torch import nn

from onward.methods.backprop import squared_norm
from onward.models.row_sums import add_rows
from onward.optim import blockwise, rounding
from onward.planner.fake_trace import OperationTally

ADAM = {"betas": (0.9, 0.999), "eps": 1e-8}


def make(kind, weights, seed=0, **options):
    names = {weight: f"weight{place}" for place, weight in enumerate(weights)}
    options = (ADAM if kind is not blockwise.SGD else {}) | options
    return kind([{"params": weights}], options, names, seed, compiled=False)


def noise(blocks, width, start=0):
    return rounding.hashed_noise(torch.arange(blocks) + start, torch.arange(width) + 2**30 + start)


def train(optimizer, weights, steps, gradient):
    generator = torch.Generator().manual_seed(1)
    for _ in range(steps):
        for weight in weights:
            weight.grad = gradient(weight, generator).to(weight.dtype)
        optimizer.step()


def noisy(weight, generator):
    return 0.3 + torch.randn(weight.shape, generator=generator)


@pytest.mark.parametrize(
    ("there_and_back", "coarsest"),
    [
        (lambda values, draws: rounding.round_to_bf16(values, draws).float(), 2**-7),
        (lambda values, draws: rounding.dequantize_signed(rounding.quantize_signed(values, draws)), 2**-3),
        (lambda v, draws: rounding.dequantize_unsigned(rounding.quantize_unsigned(v.abs(), draws)) * v.sign(), 2**-3),
    ],
    ids=["bf16", "signed", "unsigned"],
)
def test_rounding_goes_to_a_neighbour_and_is_right_on_average(there_and_back, coarsest):
    row = torch.logspace(-7, -3, 64) * torch.tensor([1.0, -1.0]).repeat(32)
    rounded = there_and_back(row.repeat(8000, 1), noise(8000, 64))
    assert (rounded / row - 1).abs().max() < coarsest
    assert (rounded.double().mean(0) / row - 1).abs().max() < coarsest / 40
    assert torch.equal(there_and_back(rounded, noise(8000, 64, start=8000)), rounded)


def test_out_of_range_a_first_moment_vanishes_and_a_second_never_shrinks():
    values = torch.tensor([[1.0, 1e-12, 0.0], [0.0, 0.0, 0.0]])
    first = rounding.dequantize_signed(rounding.quantize_signed(-values, noise(2, 3)))
    second = rounding.dequantize_unsigned(rounding.quantize_unsigned(values, noise(2, 3)))
    assert first.tolist() == [[-1, 0, 0], [0, 0, 0]]
    assert (second >= values).all() and not second[1].any()


@pytest.mark.parametrize(("kind", "stock"), [(blockwise.AdamW, torch.optim.AdamW), (blockwise.SGD, torch.optim.SGD)])
def test_in_fp32_the_updates_are_torchs(kind, stock, monkeypatch):
    monkeypatch.setattr(blockwise, "_CPU_ELEMENTS", 1024)  # so that tensors are both split and bundled
    shapes = [(9, 300), (2, 300), (1, 300), (3, 4, 8), (17,), (5, 257), ()]
    ours, theirs = ([nn.Parameter(torch.ones(shape)) for shape in shapes] for _ in range(2))
    train(make(kind, ours, lr=0.01, weight_decay=0.1), ours, 5, noisy)
    train(stock(theirs, lr=0.01, weight_decay=0.1), theirs, 5, noisy)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-6)


def test_8bit_moments_follow_adamw_over_gradients_a_thousand_times_apart():
    def gradient(weight, generator):
        return noisy(weight, generator) * torch.logspace(-3, 0, 256)

    ours, theirs = (nn.Parameter(torch.zeros(8, 256)) for _ in range(2))
    optimizer = make(blockwise.AdamW8bit, [ours], lr=1e-3)
    train(optimizer, [ours], 400, gradient)
    train(torch.optim.AdamW([theirs], lr=1e-3, weight_decay=0), [theirs], 400, gradient)
    assert (ours - theirs).norm() < 0.08 * theirs.norm()
    for part in (slice(0, 32), slice(-32, None)):
        assert ours[:, part].mean().item() == pytest.approx(theirs[:, part].mean().item(), rel=0.02)
    assert sum(value.nbytes for value in optimizer.state[ours].values()) < 2.02 * ours.numel()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_weight_with_no_gradient_stays_put_beside_large_ones(dtype):
    weight = nn.Parameter(torch.full((2, 32), 0.37, dtype=dtype))
    before, used = weight.detach().clone(), torch.arange(32) % 2
    train(make(blockwise.AdamW8bit, [weight], lr=1e-2), [weight], 500, lambda w, draws: 100 * noisy(w, draws) * used)
    assert torch.equal(weight[:, ::2], before[:, ::2]) and (weight[:, 1::2] != before[:, 1::2]).all()


@pytest.mark.parametrize("shape", [(2048,), (8, 256)])
def test_updates_far_below_one_step_of_bf16_add_up(shape):
    weight = nn.Parameter(torch.ones(shape, dtype=torch.bfloat16))
    train(make(blockwise.AdamW8bit, [weight], lr=1e-5), [weight], 1000, lambda w, _: torch.ones(w.shape))
    assert 1 - weight.double().mean().item() == pytest.approx(1000 * 1e-5, rel=0.05)


def test_the_bits_depend_on_the_seed_but_not_on_the_bundles_or_torchs_generator(monkeypatch):
    def trained(seed):
        weights = [nn.Parameter(torch.ones(shape, dtype=torch.bfloat16)) for shape in [(40, 35), (7, 35), (99,)]]
        state = torch.get_rng_state()
        train(make(blockwise.AdamW8bit, weights, seed, lr=1e-3), weights, 4, noisy)
        assert torch.equal(state, torch.get_rng_state())
        return torch.cat([weight.flatten() for weight in weights])

    first, other = trained(0), trained(1)
    monkeypatch.setattr(blockwise, "_CPU_ELEMENTS", 80)
    assert torch.equal(trained(0), first) and not torch.equal(other, first)


def test_a_step_takes_the_temporary_memory_that_the_planner_allows():
    weights = [nn.Parameter(torch.ones(2048, 4096, dtype=torch.bfloat16, device="meta")) for _ in range(4)]
    optimizer, tally = make(blockwise.AdamW8bit, weights, lr=1e-3), OperationTally()
    train(optimizer, weights, 1, lambda weight, _: torch.ones_like(weight))
    with tally.counting():
        optimizer.step()
    assert 0.75 < tally.take_peak() / blockwise.update_bytes("cuda", 4 * 2048 * 4096) <= 1


def test_a_bf16_table_gets_the_whole_sum_of_a_frequent_token():
    ids, total = torch.tensor([3, 1] * 2048 + [0]), torch.zeros(5, 2, dtype=torch.bfloat16)
    add_rows(total, ids, torch.ones(len(ids), 2))
    assert total[:, 0].tolist() == [1, 2048, 0, 2048, 0]


def test_the_norm_of_bf16_gradients_has_fp32s_digits():
    gradients = [torch.randn(size).bfloat16() for size in (5, 70_000, 2**20 + 3)]
    assert squared_norm(gradients) == pytest.approx(torch.cat(gradients).double().square().sum().item(), rel=1e-5)
