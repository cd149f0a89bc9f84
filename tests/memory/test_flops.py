import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from onward.memory.flops import FlopCounter


def count(work):
    with FlopCounter() as counter:
        work()
    return counter.total


def test_a_linear_layer_costs_two_flops_a_weight_a_row_forward_and_twice_that_backward():
    layer, rows = torch.nn.Linear(5, 7), torch.randn(3, 5, requires_grad=True)
    assert count(lambda: layer(rows)) == 2 * 3 * 35
    assert count(lambda: layer(rows).sum().backward()) == 6 * 3 * 35


@pytest.mark.parametrize("mode", [torch.inference_mode, FakeTensorMode, lambda: torch.device("meta")])
def test_the_count_is_the_same_without_autograd_or_data(mode):
    with mode():
        assert count(lambda: functional.linear(torch.ones(2, 3, 5), torch.ones(7, 5))) == 2 * 6 * 35


def test_products_added_in_place_count():
    assert count(lambda: torch.zeros(3, 7).addmm_(torch.ones(3, 5), torch.ones(5, 7))) == 2 * 3 * 5 * 7
    assert count(lambda: torch.zeros(4, 3, 7).baddbmm_(torch.ones(4, 3, 5), torch.ones(4, 5, 7))) == 8 * 3 * 5 * 7


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_the_linear_kernel_of_onednn_counts():
    linear = torch.ops.mkldnn._linear_pointwise
    assert count(lambda: linear(torch.ones(2, 3, 5), torch.ones(7, 5), None, "none", [], "")) == 2 * 6 * 35


@pytest.mark.parametrize("key_heads", [4, 2])
def test_fused_attention_counts_as_its_products_do_with_the_scores_formed_twice(key_heads):
    query = torch.randn(2, 4, 6, 8, requires_grad=True)
    key, value = (torch.randn(2, key_heads, 10, 8, requires_grad=True) for _ in range(2))
    one_product = 2 * (2 * 4) * 6 * 10 * 8

    def attend():
        return functional.scaled_dot_product_attention(query, key, value, enable_gqa=True)

    for backend, products_backward in ((SDPBackend.MATH, 4), (SDPBackend.FLASH_ATTENTION, 5)):
        with sdpa_kernel(backend):
            assert count(attend) == 2 * one_product
            assert count(lambda: attend().sum().backward()) == (2 + products_backward) * one_product


def test_tangents_count():
    left, right = torch.randn(3, 5), torch.randn(5, 7)
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(tensor, torch.ones_like(tensor)) for tensor in (left, right)]
        assert count(lambda: duals[0] @ duals[1]) == 3 * (2 * 3 * 5 * 7)


def test_a_row_of_a_mixture_of_experts_meets_one_experts_matrix():
    """In the forward product and in both gradients, whose operands are grouped in other ways."""
    with torch.device("meta"):
        rows, experts = (
            torch.ones(shape, dtype=torch.bfloat16, requires_grad=True) for shape in ((48, 16), (3, 16, 32))
        )
        ends, upstream = torch.tensor([16, 32, 48], dtype=torch.int32), torch.ones(48, 32, dtype=torch.bfloat16)
    assert count(lambda: torch._grouped_mm(rows, experts, ends)) == 2 * 48 * 16 * 32
    assert count(lambda: torch._grouped_mm(rows, experts, ends).backward(upstream)) == 6 * 48 * 16 * 32
