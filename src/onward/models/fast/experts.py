"""Fused experts as grouped products, over copies of the tokens that are sorted by their expert.

Around the products, rows move only by gathers, so every sum has a fixed order and a GPU's host never
reads the routing. An adapter adds two thin products, where peft would build an adapted copy of all experts.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers.activations import SiLUActivation

from onward import compat
from onward.models.fast.architectures import is_fused_experts
from onward.models.fast.cpu_matmul import grouped_linear
from onward.models.patches import Patches

Gate = Callable[[Any, torch.Tensor, torch.Tensor], torch.Tensor]  # computes what `weighted_gate` does

_RANK_STEP = 8  # a grouped product wants rows of a multiple of 16 bytes


class _Routes(NamedTuple):
    """A row is one token's visit to one expert."""

    tokens: torch.Tensor  # of each row
    experts: torch.Tensor  # of each row, in rising order
    ends: torch.Tensor  # of each expert's rows
    visits: torch.Tensor  # each row's place among the router's choices
    rows: torch.Tensor  # each token's, of (tokens, experts a token)

    @classmethod
    def of(cls, chosen: torch.Tensor, count: int) -> "_Routes":
        # A GPU sorts byte by byte, so narrow keys take fewer launches.
        experts, visits = chosen.flatten().short().sort(stable=True)
        numbers = torch.arange(count, dtype=experts.dtype, device=experts.device)
        ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
        return cls(visits // chosen.shape[1], experts, ends, visits, visits.int().argsort().view(chosen.shape))


def _spread(hidden: torch.Tensor, routes: _Routes) -> torch.Tensor:
    return hidden.index_select(0, routes.tokens)


def _collect(rows: torch.Tensor, routes: _Routes) -> torch.Tensor:
    """One kernel gathers and sums. It has no forward-mode rule, and would prepare for a backward pass of its own."""
    return functional.embedding_bag(routes.rows, rows.detach(), mode="sum")


def _sort(choices: torch.Tensor, routes: _Routes) -> torch.Tensor:
    return choices.reshape(-1, 1).index_select(0, routes.visits)


def _unsort(rows: torch.Tensor, routes: _Routes) -> torch.Tensor:
    return rows.index_select(0, routes.rows.flatten()).view(routes.rows.shape)


class _Move(torch.autograd.Function):
    """A linear map with its transpose, where autograd would scatter."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, routes: _Routes, there: Any, back: Any) -> Any:
        ctx.routes, ctx.back = routes, back
        return there(rows, routes)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return ctx.back(gradient, ctx.routes), None, None, None


def weighted_gate(experts: Any, projected: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """The router's weights go on before the down projection, whose output then need not be kept."""
    activated: torch.Tensor = compat.apply_gate(experts, projected) if experts.has_gate else experts.act_fn(projected)
    return (activated * weights).to(projected.dtype)


class _WeightedSiLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projected: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(projected, weights)
        gate, up = projected.chunk(2, -1)
        return functional.silu(gate).mul_(up).mul_(weights.to(up.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        projected, weights = ctx.saved_tensors
        for_projected, narrow = torch.empty_like(projected), weights.to(projected.dtype)
        (gate, up), (for_gate, for_up) = projected.chunk(2, -1), for_projected.chunk(2, -1)
        term = functional.silu(gate).mul_(gradient)
        torch.mul(term, narrow, out=for_up)
        for_weights = term.mul_(up).sum(-1, keepdim=True)
        torch.mul(gradient, up, out=term).mul_(narrow)
        torch.ops.aten.silu_backward.grad_input(term, gate, grad_input=for_gate)
        return for_projected, for_weights


def written_gate(experts: Any, projected: torch.Tensor, weights: torch.Tensor) -> Any:
    """Keeps only its inputs, as the compiled form does."""
    if compat.has_plain_gate(experts) and isinstance(experts.act_fn, nn.SiLU | SiLUActivation):
        return _WeightedSiLU.apply(projected, weights)
    return checkpoint(weighted_gate, experts, projected, weights, use_reentrant=False, preserve_rng_state=False)


def _low_rank_term(wrapper: Any, rows: torch.Tensor, ends: torch.Tensor) -> Any:
    """peft keeps all experts' factors in two matrices: (experts x rank, inputs) and (outputs, rank x experts)."""
    (name,) = wrapper.active_adapters
    down = wrapper.lora_A[name].weight.unflatten(0, (len(ends), -1))
    up = wrapper.lora_B[name].weight.unflatten(1, (-1, len(ends))).permute(2, 0, 1)
    if padding := -down.shape[1] % _RANK_STEP:
        down, up = functional.pad(down, (0, 0, 0, padding)), functional.pad(up, (0, padding))
    thin = compat.grouped_product(rows, down.mT, ends) * wrapper.scaling[name]
    return compat.grouped_product(thin, up.contiguous().mT, ends)


def _wrappers(module: Any) -> Iterator[Any]:
    """peft puts one around the experts for each adapted stack of matrices."""
    while hasattr(module, "parameter_name"):
        yield module
        module = module.base_layer


def _has_one_adapter(wrapper: Any) -> bool:
    names = wrapper.active_adapters
    return not wrapper.merged and len(names) == 1 and names[0] in wrapper.lora_A


def _forward(gate: Gate, module: Any, experts: Any, hidden: torch.Tensor, chosen: Any, weights: torch.Tensor) -> Any:
    if not all(map(_has_one_adapter, _wrappers(module))):
        return type(module).forward(module, hidden, chosen, weights)
    adapters = {wrapper.parameter_name: wrapper for wrapper in _wrappers(module) if not wrapper.disable_adapters}
    routes = _Routes.of(chosen, len(experts.down_proj))

    def project(rows: torch.Tensor, name: str) -> Any:
        outputs = grouped_linear(rows, getattr(experts, name), experts.is_transposed, routes.ends)
        return outputs + _low_rank_term(adapters[name], rows, routes.ends) if name in adapters else outputs

    learns = torch.is_grad_enabled()
    rows = _Move.apply(hidden, routes, _spread, _collect) if learns else _spread(hidden, routes)
    shares = _Move.apply(weights, routes, _sort, _unsort) if learns else _sort(weights, routes)
    first = "gate_up_proj" if experts.has_gate else "up_proj"
    rows = project(rows, first)
    if experts.has_bias:  # as products, whose gradients are summed in fp32 and in a fixed order
        membership = (routes.experts[:, None] == torch.arange(len(routes.ends), device=rows.device)).to(rows.dtype)
        rows = torch.addmm(rows, membership, getattr(experts, f"{first}_bias"))
    rows = project((gate if learns and len(rows) > 1 else weighted_gate)(experts, rows, shares), "down_proj")
    if experts.has_bias:
        rows = torch.addmm(rows, (membership * shares).to(rows.dtype), experts.down_proj_bias)
    return (_Move.apply(rows, routes, _collect, _spread) if learns else rows[routes.rows].sum(1)).to(hidden.dtype)


def group_experts(model: nn.Module, patches: Patches, gate: Gate = written_gate) -> None:
    for module in model.modules():
        wrappers = list(_wrappers(module))
        experts = wrappers[-1].base_layer if wrappers else module
        # A norm after each expert would undo the router's weights.
        if is_fused_experts(experts) and not getattr(experts, "has_post_expert_norm", False):
            patches.add(module, "forward", functools.partial(_forward, gate, module, experts))
