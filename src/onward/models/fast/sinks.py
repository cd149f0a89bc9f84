"""Attention sinks: each head has a learnt logit that takes part in the softmax, and has no value."""

from typing import Any

import torch

from onward import compat


def softmax_beside(scores: torch.Tensor, sinks: torch.Tensor) -> torch.Tensor:
    """`sinks` has one logit for each row of the scores."""
    return torch.cat([scores, sinks.to(scores.dtype)], dim=-1).softmax(-1)[..., :-1]


class FlashWithSinks(torch.autograd.Function):
    """A sink only adds to the softmax's divisor, which rescales flash attention's output.

    torch drops the gradient of the log-sum-exp, so rescaling under autograd would be wrong. But the backward
    kernel forms the probabilities from the log-sum-exp that it is given, and is exact with one that includes the sink.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Any, key: Any, value: Any, sinks: torch.Tensor, bounds: tuple[Any, ...], options: Any
    ) -> torch.Tensor:
        """`bounds` and `options` are the further arguments of `varlen_attn`."""
        from torch.nn.attention.varlen import AuxRequest, varlen_attn

        output, own = varlen_attn(query, key, value, *bounds, return_aux=AuxRequest(lse=True), **options)
        log_sums = torch.logaddexp(own, sinks.float()[:, None])  # of (heads, tokens)
        output = output.mul_((own - log_sums).exp().T[..., None])
        ctx.save_for_backward(query, key, value, output, log_sums, sinks)
        ctx.bounds, ctx.scale, ctx.window = bounds, options["scale"], list(options["window_size"])
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        *tensors, output, log_sums, sinks = ctx.saved_tensors
        is_causal, no_seed = ctx.window == [-1, 0], torch.zeros(2, dtype=torch.uint64, device=gradient.device)
        for_tensors = compat.flash_attention_backward(
            gradient, *tensors, output, log_sums, *ctx.bounds, is_causal, no_seed, ctx.scale, ctx.window
        )
        for_sinks = None
        if ctx.needs_input_grad[3]:
            shares = (sinks.float()[:, None] - log_sums).exp()
            for_sinks = -(shares * (gradient * output).sum(-1, dtype=torch.float32).T).sum(1)
        return *for_tensors, for_sinks, None, None
