"""The fast way to decode: the prompts' trie is computed once, into a cache that is made once and filled in place."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn import functional
from transformers import AttentionInterface

from onward import compat
from onward.engine.examples import paths_of
from onward.models.collate import send
from onward.models.fast import architectures, attention
from onward.models.fast.cpu_matmul import product
from onward.models.fast.layout import Layout
from onward.models.patches import Patches
from onward.models.prefixes import Node, trie_of

_NAME = "onward_cached"
_LEAST_SHARED = 32  # tokens spared; below that, another segment costs the attention more than it saves
KEY_STEP = 32  # lengths are rounded up to it: GPU kernels want aligned masks, and oneDNN builds one for each shape


def serves(config: Any, longest: int) -> bool:
    """Whether all that a row remembers is the keys and values of plain attention."""
    kinds = getattr(config.get_text_config(), "layer_types", None) or ()
    return architectures.obstacle(config, longest) is None and set(kinds) <= {"full_attention", "sliding_attention"}


def _attend(module: Any, query: Any, key: Any, value: Any, mask: Any, *, attend_cached: Any, **options: Any) -> Any:
    return attend_cached(module, query, key, value, mask, **options)


AttentionInterface.register(_NAME, _attend)


@dataclass(frozen=True, kw_only=True)
class _CachedLayout(Layout):
    """Segments whose keys, with those of their ancestors, are taken from the cache."""

    seen: tuple[NDArray[np.int64], ...]  # for each segment, the slots of its path

    @functools.cached_property
    def key_lengths(self) -> tuple[int, ...]:
        return tuple(map(len, self.seen))

    @functools.cached_property
    def key_tokens(self) -> torch.Tensor:
        return send(torch.tensor(np.concatenate(self.seen)), self.device)


class PackedCache:
    """Each row has `capacity` slots, and its token at a position has the slot of that number."""

    def __init__(self, model: Any, device: torch.device, prefill_tokens: int, before_call: Callable[[], None]) -> None:
        self._model, self._device, self._prefill_tokens, self._before_call = model, device, prefill_tokens, before_call
        self._layers: dict[nn.Module, tuple[torch.Tensor, torch.Tensor]] = {}  # each (slots, key heads, size)
        self._masks: dict[int | None, torch.Tensor] = {}
        self._lengths, self._capacity = np.zeros(0, dtype=np.int64), 0
        self._patches = Patches()
        self._patches.add(model.config.get_text_config(), compat.ATTENTION_ATTRIBUTE, _NAME)
        for module in model.modules() if device.type == "cpu" else ():
            if type(module) is nn.Linear:
                self._patches.add(module, "forward", functools.partial(_project, module))

    def start(self, prompts: Sequence[NDArray[np.int64]], most_tokens: int) -> torch.Tensor:
        """The logits after each prompt. Its last token takes an ordinary step, so the trie needs no output layer."""
        self._lengths = np.array([len(prompt) - 1 for prompt in prompts])
        self._capacity = _rounded_up(int(self._lengths.max()) + most_tokens)
        nodes = trie_of([prompt[:-1] for prompt in prompts], _LEAST_SHARED)
        slots = [self._slots(node.members[0], node) for node in nodes]
        paths = paths_of([node.parent for node in nodes])
        for chunk in self._chunks(nodes):
            seen = tuple(np.concatenate([slots[step] for step in paths[number]]) for number in chunk)
            self._prefill(prompts, [nodes[number] for number in chunk], seen)
        copies = [
            (own, self._slots(row, node)) for node, own in zip(nodes, slots, strict=True) for row in node.members[1:]
        ]
        self._copy(copies)
        return self.advance([int(prompt[-1]) for prompt in prompts])

    def advance(self, tokens: Sequence[int]) -> torch.Tensor:
        slots = np.arange(len(tokens)) * self._capacity + self._lengths
        input_ids, positions, places = self._send(np.stack([np.array(tokens), self._lengths, slots]))
        self._masks.clear()
        logits = self._call(input_ids, positions, functools.partial(self._attend_rows, places, positions))
        self._lengths = self._lengths + 1
        return logits

    def keep(self, rows: Sequence[int]) -> list[int]:
        """The others leave. Gives the rows' new order: the last ones move into the gaps, so that few are copied."""
        kept, late = set(rows), [row for row in rows if row >= len(rows)]
        order = [row if row in kept else late.pop() for row in range(len(rows))]
        spans = [(new, old, np.arange(self._lengths[old])) for new, old in enumerate(order) if new != old]
        self._copy([(old * self._capacity + span, new * self._capacity + span) for new, old, span in spans])
        self._lengths = self._lengths[order]
        return order

    def _slots(self, row: int, node: Node) -> NDArray[np.int64]:
        return row * self._capacity + np.arange(node.start, node.stop)

    def _chunks(self, nodes: Sequence[Node]) -> Iterator[list[int]]:
        chunk, tokens = list[int](), 0
        for number, node in enumerate(nodes):
            if chunk and tokens + node.stop - node.start > self._prefill_tokens:
                yield chunk
                chunk, tokens = [], 0
            chunk.append(number)
            tokens += node.stop - node.start
        if chunk:
            yield chunk

    def _prefill(
        self, prompts: Sequence[NDArray[np.int64]], nodes: Sequence[Node], seen: tuple[NDArray[np.int64], ...]
    ) -> None:
        columns = [
            [prompts[node.members[0]][node.start : node.stop], np.arange(node.start, node.stop), path[node.start :]]
            for node, path in zip(nodes, seen, strict=True)
        ]
        input_ids, positions, places = self._send(np.concatenate(columns, axis=1))
        lengths = tuple(node.stop - node.start for node in nodes)
        layout = _CachedLayout(lengths, (None,) * len(nodes), self._device, seen=seen)

        def attend(module: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any) -> Any:
            keys, values = (cached.transpose(0, 1)[None] for cached in self._store(module, places, key, value))
            return attention.attend(module, query, keys, values, mask, layout=layout, **options)

        self._call(input_ids, positions, attend, logits_to_keep=1)

    def _call(self, input_ids: torch.Tensor, positions: torch.Tensor, attend: Any, **options: Any) -> torch.Tensor:
        self._before_call()
        with self._patches.applied():
            output = self._model(
                input_ids=input_ids[None],
                position_ids=positions[None],
                use_cache=False,
                attend_cached=attend,
                **options,
            )
        logits: torch.Tensor = output.logits[0]
        return logits

    def _store(self, module: Any, places: torch.Tensor, key: Any, value: Any) -> tuple[torch.Tensor, torch.Tensor]:
        if module not in self._layers:
            # Zeros, since a weight of 0 would not hide a NaN in a slot that is masked.
            slots = len(self._lengths) * self._capacity
            self._layers[module] = (_zeros(slots, key), _zeros(slots, value))
        for cached, new in zip(self._layers[module], (key, value), strict=True):
            _put(cached, places, new[0].transpose(0, 1))
        return self._layers[module]

    def _attend_rows(
        self,
        places: torch.Tensor,
        positions: torch.Tensor,
        module: Any,
        query: Any,
        key: Any,
        value: Any,
        mask: Any,
        **options: Any,
    ) -> tuple[torch.Tensor, None]:
        """One token of each row. The query heads that share a key head stand as the queries of that head."""
        scale = options.get("scaling") or query.shape[-1] ** -0.5
        variant = attention.Variant(scale, options.get("sliding_window"), options.get("softcap"))
        rows, length = len(self._lengths), _rounded_up(int(self._lengths.max()) + 1)
        keys, values = (
            cached.unflatten(0, (-1, self._capacity))[:rows, :length].transpose(1, 2)
            for cached in self._store(module, places, key, value)
        )
        queries = query[0].transpose(0, 1).unflatten(1, (keys.shape[1], -1))
        if variant.window not in self._masks:
            self._masks[variant.window] = _mask(positions, length, variant.window, query.dtype)
        visible = self._masks[variant.window]
        if variant.cap:
            scores = torch.tanh(queries @ keys.mT * (variant.scale / variant.cap)) * variant.cap
            output = (scores + visible).softmax(-1) @ values
        else:
            output = functional.scaled_dot_product_attention(queries, keys, values, visible, scale=variant.scale)
        return output.reshape(1, rows, query.shape[1], -1), None

    def _copy(self, pairs: Sequence[tuple[NDArray[np.int64], NDArray[np.int64]]]) -> None:
        if pairs:
            sources, places = self._send(np.concatenate(pairs, axis=1))
            for layer in self._layers.values():
                for cached in layer:
                    _put(cached, places, cached.index_select(0, sources))

    def _send(self, numbers: NDArray[np.int64]) -> torch.Tensor:
        return send(torch.tensor(numbers, dtype=torch.int64), self._device)


def _put(cached: torch.Tensor, places: torch.Tensor, new: torch.Tensor) -> None:
    """No place comes twice, so the result is certain. torch's deterministic form would sort them, in many launches."""
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    compat.set_deterministic(False)
    try:
        cached.index_copy_(0, places, new)
    finally:
        compat.set_deterministic(was_on, warn_only=only_warns)


def _rounded_up(length: int) -> int:
    return -(-length // KEY_STEP) * KEY_STEP


def _zeros(slots: int, like: torch.Tensor) -> torch.Tensor:
    return like.new_zeros(slots, like.shape[1], like.shape[3])


def _mask(positions: torch.Tensor, length: int, window: int | None, dtype: torch.dtype) -> torch.Tensor:
    distances = positions[:, None] - torch.arange(length, device=positions.device)
    hidden = (distances < 0) | (distances >= window) if window else distances < 0
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)[:, None, None]


def _project(layer: nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    outputs = product(inputs.flatten(0, -2), layer.weight.T).view(*inputs.shape[:-1], -1)
    return outputs if layer.bias is None else outputs.add_(layer.bias)
