"""Grouped-query attention on the stock path, on a GPU or in a precision that flash attention does not serve.

transformers then still hands torch the shared key heads. No other fused kernel takes those, so torch would fall back
to the form that keeps a square of scores for every head.
"""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from onward.models.patches import Patches


class _RepeatedKeys(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is not functional.scaled_dot_product_attention or not kwargs.get("enable_gqa"):
            return function(*args, **kwargs)
        query, *shared = args[:3]
        times = query.shape[1] // shared[0].shape[1]
        key, value = (tensor[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2) for tensor in shared)
        return function(query, key, value, *args[3:], **kwargs | {"enable_gqa": False})


def _with_repeated_keys(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _RepeatedKeys():
        return forward(*args, **kwargs)


def repeat_shared_keys(model: nn.Module, patches: Patches) -> None:
    for module in model.modules():
        if getattr(module, "num_key_value_groups", 1) > 1:
            patches.wrap(module, _with_repeated_keys)
