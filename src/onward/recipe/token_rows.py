"""Which rows of the embedding and the output layer are new, and which of them train beside an adapter."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from onward.errors import InputError
from onward.models.loading import ModelSpec, quiet_transformers
from onward.models.token_rows import TokenRows, token_layers
from onward.models.untrained import untrained_rows
from onward.models.vocabulary import NewRows
from onward.settings.schema import Settings

NONE = ("none",)  # of `lora_trainable_tokens`
_MOST_SHOWN = 6


class RowChoice:
    """For a job with LoRA. Without it, every row trains."""

    def __init__(self, model_spec: ModelSpec, tokenizer: Any, settings: Settings) -> None:
        self._model_spec, self._tokenizer, self._settings = model_spec, tokenizer, settings
        with quiet_transformers():
            self._skeleton = model_spec.skeleton()
        self._layers = dict(token_layers(self._skeleton))
        self._is_tied = len({module.weight for module in self._layers.values()}) < len(self._layers)
        self._open = [name for name in self._layers if self._is_frozen(name)]
        if self._is_tied and list(self._layers)[-1] not in self._open:
            self._open = []  # peft would put the embedding's rows on the output layer too

    def _trains_whole(self, layer: str) -> bool:
        earlier = self._model_spec.adapter.config.get("modules_to_save") if self._model_spec.adapter else None
        return layer.endswith((*self._settings.lora_modules_to_save, *(earlier or ())))

    def _is_frozen(self, layer: str) -> bool:
        adapted = (*self._settings.lora_target_modules, *(one.layers if (one := self._model_spec.adapter) else ()))
        is_adapted = f".{layer}".endswith(tuple(f".{name}" for name in adapted))
        is_plain = isinstance(self._layers[layer], nn.Embedding | nn.Linear)
        return is_plain and not is_adapted and not self._trains_whole(layer)

    def given(self) -> TokenRows:
        """Those that are known without the weights: an earlier adapter's, and those that the settings name."""
        new = list(self._model_spec.new_rows.pieces) if self._model_spec.new_rows else []
        if new and any(name not in self._open and not self._trains_whole(name) for name in self._layers):
            names = " and ".join(name.rpartition(".")[2] for name in self._layers)
            raise InputError(
                f"With these LoRA settings, the adapter could not hold the rows of added_tokens in {names}.",
                f"Leave {names} out of lora_target_modules, and name all or none of them in lora_modules_to_save.",
            )
        named = _ids(self._tokenizer, self._settings, self._skeleton.config.get_text_config().vocab_size)
        return self.joined(self._of_earlier_adapter(), dict.fromkeys(self._open, (*new, *named)))

    def _of_earlier_adapter(self) -> TokenRows:
        rows = self._model_spec.adapter.config.get("trainable_token_indices") if self._model_spec.adapter else None
        if not isinstance(rows, dict):
            return {next(iter(self._layers)): rows or ()}
        return {name: ids for key, ids in rows.items() for name in self._layers if name.endswith(key)}

    def untrained(self, targets: Sequence[int]) -> TokenRows:
        """Reads the weights' files."""
        found: dict[str, list[int]] = {}
        for name in self._open[-1:] if self._is_tied else self._open:
            padding = getattr(self._layers[name], "padding_idx", None)  # a lookup gives that row no gradient
            tokens = [token for token in targets if token != padding]
            found[name] = untrained_rows(self._model_spec.files, self._skeleton, name, tokens)
        return self.joined(found, {})

    def joined(self, first: TokenRows, second: TokenRows) -> TokenRows:
        """The rows of `first` keep their places, so that an earlier adapter's still fit."""
        rows = {name: [*first.get(name, ()), *sorted(second.get(name, ()))] for name in self._layers}
        if self._is_tied and len(self._open) > 1:
            rows = {name: [*_tokens_of(first), *sorted(_tokens_of(second))] for name in self._layers}
        return {name: list(dict.fromkeys(ids)) for name, ids in rows.items() if ids}


def _tokens_of(rows: TokenRows) -> list[int]:
    return list(dict.fromkeys(token for ids in rows.values() for token in ids))


def _ids(tokenizer: Any, settings: Settings, size: int) -> list[int]:
    named = () if settings.lora_trainable_tokens == NONE else settings.lora_trainable_tokens
    vocabulary = tokenizer.get_vocab() if tokenizer is not None and (named or settings.added_tokens) else {}
    if unknown := [token for token in named if vocabulary.get(token, size) >= size]:
        raise InputError(
            f"lora_trainable_tokens: {unknown[0]!r} is not a token of the model.",
            "Spell it as the tokenizer's vocabulary does, or make it one with added_tokens.",
        )
    return [vocabulary[token] for token in (*settings.added_tokens, *named)]


def with_new_rows(model_spec: ModelSpec, new_tokens: Mapping[int, Sequence[int]]) -> ModelSpec:
    """Changes the config, in place, to have room for these tokens. Each comes with the ids that spelled it before."""
    text, adapter = model_spec.config.get_text_config(), model_spec.adapter
    size = max(text.vocab_size, max(new_tokens) + 1)
    if size > text.vocab_size and adapter and adapter.vocabulary(model_spec.skeleton()):
        raise InputError(
            f"The adapter {adapter.files.name} holds the whole embedding, which has no room for added_tokens.",
            "Merge it first, as `onward export --merge` does, and give that model.",
        )
    stored_size = adapter.base_values.get("vocab_size", text.vocab_size) if adapter else text.vocab_size
    # A tokenizer may have had tokens beyond the model's rows, and the new ones come after those.
    pieces = {**dict.fromkeys(range(text.vocab_size, size), ()), **new_tokens}
    text.vocab_size = size
    return replace(model_spec, new_rows=NewRows(stored_size, pieces))


def with_given_rows(model_spec: ModelSpec, tokenizer: Any, settings: Settings) -> ModelSpec:
    if settings.lora_rank and (settings.added_tokens or settings.lora_trainable_tokens or model_spec.adapter):
        return replace(model_spec, token_rows=RowChoice(model_spec, tokenizer, settings).given())
    return model_spec


def beyond(rows: TokenRows, others: TokenRows) -> list[int]:
    """The tokens that have a row in `rows` which `others` lacks."""
    return sorted({token for name, ids in rows.items() for token in set(ids) - set(others.get(name, ()))})


def spelled(tokens: Iterable[int], tokenizer: Any) -> str:
    """The tokenizer's own added tokens come first, since they are the ones that users know."""
    added = set(tokenizer.get_added_vocab().values()) if tokenizer is not None else set()
    ordered = sorted(tokens, key=lambda token: (token not in added, token))
    names = [
        repr(text) if tokenizer is not None and (text := tokenizer.convert_ids_to_tokens(token)) else f"id {token}"
        for token in ordered[:_MOST_SHOWN]
    ]
    return ", ".join(names) + (f" and {len(ordered) - _MOST_SHOWN:,} more" if len(ordered) > _MOST_SHOWN else "")


def notes(model_spec: ModelSpec, tokenizer: Any, settings: Settings) -> list[str]:
    found = []
    if new := model_spec.new_rows:
        size = model_spec.config.get_text_config().vocab_size
        room = f"the vocabulary grows to {size:,}" if size > new.stored_size else "the model has spare rows for them"
        found.append(f"{spelled(new.pieces, tokenizer)} added; {room}")
    if model_spec.token_rows:
        given = RowChoice(model_spec, tokenizer, settings).given()
        if untrained := beyond(model_spec.token_rows, given):
            found.append(f"the model has never learnt {spelled(untrained, tokenizer)}, which the data supervises")
        found.append(
            f"the rows of {spelled(_tokens_of(model_spec.token_rows), tokenizer)} train with the adapter, "
            "which a server that loads only LoRA matrices then needs merged"
        )
    return found
