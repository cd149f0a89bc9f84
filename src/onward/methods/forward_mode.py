"""fmad: the exact derivative of the loss along random directions, by forward-mode differentiation."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from onward import compat
from onward.engine import rng
from onward.engine.protocols import Loss, SupportsBatch
from onward.errors import InputError
from onward.methods.forward_only import ForwardOnly
from onward.methods.substitution import Substitution

_PRODUCTS = frozenset((functional.linear, torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__))


class _Dual(Substitution):
    def substitute(self, weight: torch.Tensor, direction: torch.Tensor) -> torch.Tensor:
        if not compat.is_forward_mode_enabled():
            raise NotImplementedError("a custom autograd function drops the tangent of a trained weight")
        dual: torch.Tensor = forward_ad.make_dual(weight, direction)
        return dual

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if function in _PRODUCTS and not kwargs and _has_tangent(args[0]) and not any(map(_has_tangent, args[1:])):
            # torch would give a frozen weight a tangent of zeros and multiply by it: three products where two do.
            value, tangent = forward_ad.unpack_dual(args[0])
            return forward_ad.make_dual(function(value, *args[1:]), function(tangent, args[1]))
        # torch has no forward-mode rule for the experts' products.
        if getattr(function, "__name__", "") in compat.GROUPED_PRODUCT_FUNCTIONS and kwargs.get("bias") is None:
            return _by_product_rule(lambda left, right: function(left, right, *args[2:], **kwargs), *args[:2])
        return function(*args, **kwargs)


def _by_product_rule(multiply: Callable[..., torch.Tensor], left: torch.Tensor, right: torch.Tensor) -> Any:
    (left, left_tangent), (right, right_tangent) = forward_ad.unpack_dual(left), forward_ad.unpack_dual(right)
    terms = [multiply(a, b) for a, b in ((left_tangent, right), (left, right_tangent)) if not (a is None or b is None)]
    value = multiply(left, right)
    return forward_ad.make_dual(value, sum(terms[1:], terms[0])) if terms else value


def _has_tangent(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None


class ForwardMode(ForwardOnly):
    def differentiate(self, batch: SupportsBatch, step: int, number: int) -> tuple[Loss, torch.Tensor]:
        # The fused attention kernels have no forward-mode rule.
        with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH):
            try:
                with _Dual(self.directions, step, number):
                    loss = self.objective(batch, 1.0)
            except NotImplementedError as error:
                raise _refusal(str(error).partition("\n")[0].rstrip(".")[:300]) from None
            derivative = forward_ad.unpack_dual(loss.scaled).tangent
            if derivative is None:
                raise _refusal("no tangent reaches the loss")
            return loss, derivative

    @torch.no_grad()
    def check(self, batch: SupportsBatch) -> None:
        """Refuses a model that forward mode cannot get through, and leaves no trace."""
        with rng.preserved():
            self.differentiate(batch, 0, 0)


def _refusal(reason: str) -> InputError:
    return InputError(
        f"gradient_method: fmad cannot run this model, as an operation has no forward-mode rule: {reason}.",
        "Use zo, which estimates the same derivative from forward passes alone, or bp.",
    )
