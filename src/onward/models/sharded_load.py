"""A pretrained model whose weights are read only when they are asked for, and only some rows of each."""

import copy
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from onward import compat
from onward.checkpoint.safetensors_io import DTYPES
from onward.errors import InputError
from onward.models.loading import ModelSpec
from onward.models.vocabulary import token_parameters


class CannotStream(Exception):
    """The files can only be loaded whole. The message says why."""


@dataclass(frozen=True)
class _Source:
    shape: torch.Size
    read: Callable[[slice], torch.Tensor]  # these rows


class StreamedModel:
    """`model` has its buffers, and the weights that its files lack, as `from_pretrained` would have made them."""

    def __init__(self, model_spec: ModelSpec, dtype: torch.dtype, rows_of: Callable[[int], slice]) -> None:
        model_spec.require_weights()
        if model_spec.is_prequantized:
            raise CannotStream("it is stored in 4 bits; its unquantized original is read in shards")
        if model_spec.is_dequantized:
            raise CannotStream("it is stored quantized; its unquantized original is read in shards")
        self.model, self._rows_of = model_spec.skeleton(dtype), rows_of
        self._waiting: dict[nn.Parameter, _Source] = {}
        try:
            sources = _sources(self.model, _open(model_spec.files.weights()))
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"Cannot read the weights of {model_spec.files.name}: {error}", "Copy them again."
            ) from None
        for name in model_spec.discarded_weights():
            sources.pop(name, None)
        live = self.model.state_dict(keep_vars=True)
        if new := model_spec.new_rows:
            for name, parameter in token_parameters(self.model).items():
                if (stored := sources.get(name)) and stored.shape == (new.stored_size, *parameter.shape[1:]):
                    read = functools.partial(new.read, stored.read, len(parameter), dtype)
                    sources[name] = _Source(parameter.shape, read)
        fitting = {name: source for name, source in sources.items() if source.shape == live[name].shape}
        found = _by_tensor(fitting, live)
        optional = {name for name, tensor in live.items() if name not in sources and _may_be_missing(self.model, name)}
        self.new_weights = sorted({name for name, tensor in live.items() if tensor not in found} - optional)
        model_spec.check_new_weights(self.model, self.new_weights)
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            self._leave_meta(tensor, found.get(tensor))
        self.model.initialize_weights()

    def _leave_meta(self, tensor: torch.Tensor, source: _Source | None) -> None:
        if source is None:
            values = torch.empty_like(tensor, device="cpu") if tensor.is_meta else tensor.detach().clone()
        elif isinstance(tensor, nn.Parameter) and tensor.dim() > 1:
            # One number stands for all. On the meta device, peft would drop its adapters' values too.
            values = torch.full((), torch.nan, dtype=tensor.dtype).expand(tensor.shape)
            self._waiting[tensor] = source
        else:
            values = source.read(slice(None)).to(tensor.dtype)
        is_parameter = isinstance(tensor, nn.Parameter)
        torch.utils.swap_tensors(tensor, nn.Parameter(values, tensor.requires_grad) if is_parameter else values)
        compat.mark_initialised(tensor, source is not None)

    def fill_rows(self, parameter: nn.Parameter, rows: Sequence[int]) -> None:
        """For what copies these rows before the parameter is filled. The others do not become resident."""
        if source := self._waiting.get(parameter):
            values = source.read(slice(None))[list(rows)]
            if not parameter.is_contiguous():  # still one number for all
                parameter.data = torch.empty(parameter.shape, dtype=parameter.dtype)
            parameter.data[list(rows)] = values.to(parameter.dtype)

    def fill(self, parameters: Iterable[nn.Parameter]) -> None:
        """Only this rank's rows are written, so the others never become resident."""
        for parameter in parameters:
            if source := self._waiting.pop(parameter, None):
                parameter.data = torch.empty(parameter.shape, dtype=parameter.dtype)
                rows = self._rows_of(len(parameter))
                if rows.stop > rows.start:
                    parameter.data[rows] = source.read(rows)

    def take(self, parameter: nn.Parameter) -> torch.Tensor:
        """All the values of a weight that has left the model."""
        values = self.read(parameter)
        self._waiting.pop(parameter, None)
        return values

    def read(self, parameter: nn.Parameter) -> torch.Tensor:
        """All the values of a weight, which itself stays as it is."""
        source = self._waiting.get(parameter)
        return source.read(slice(None)).to(parameter.dtype) if source else parameter.detach().clone()


def _open(paths: Sequence[Path]) -> dict[str, Any]:
    if any(path.suffix != ".safetensors" for path in paths):
        raise CannotStream("its weights are not in safetensors files")
    files = [safe_open(path, "pt", backend="pread") for path in paths]  # a mapped file would count as resident
    return {key: file for file in files for key in file.keys()}  # noqa: SIM118


def module_names(model: Any, keys: Iterable[str]) -> dict[str, tuple[str, str | None]]:
    """For each stored key that the model reads: its name there, and the pattern of its conversion, if it has one."""
    transforms, names = compat.get_model_conversion_mapping(model), model.state_dict()
    converters = [transform for transform in transforms if isinstance(transform, compat.WeightConverter)]
    renamings = [transform for transform in transforms if not isinstance(transform, compat.WeightConverter)]
    found = {}
    for key in sorted(keys, key=compat.dot_natural_key):
        name, pattern = compat.rename_source_key(key, renamings, converters, model.base_model_prefix, names)
        if name in names:
            found[key] = (name, pattern)
        elif key in names:
            found[key] = (key, None)
    return found


def _sources(model: Any, files: Mapping[str, Any]) -> dict[str, _Source]:
    """By the model's names, which transformers may derive from several of the files', as for experts."""
    names = model.state_dict()
    sources: dict[str, _Source] = {}
    converted: dict[str, list[tuple[str, str]]] = {}
    for key, (name, pattern) in module_names(model, files).items():
        if pattern:
            converted.setdefault(name, []).append((key, pattern))
        else:
            shape = torch.Size(files[key].get_slice(key).get_shape())
            sources[name] = _Source(shape, functools.partial(_read_rows, files[key], key))
    converters = [one for one in compat.get_model_conversion_mapping(model) if isinstance(one, compat.WeightConverter)]
    for name, keys in converted.items():
        converter = next(converter for converter in converters if keys[0][1] in converter.source_patterns)
        convert = functools.partial(_convert, model, converter, name, keys)
        try:
            shapes = convert(lambda key: _shape_of(files[key], key))
        except Exception as error:  # an architecture's own operations, on tensors without values
            raise CannotStream(f"transformers cannot convert {name} by itself ({error})") from None
        for target in shapes.keys() & names.keys():
            sources[target] = _Source(shapes[target].shape, functools.partial(_converted_rows, convert, files, target))
    return sources


def _read_rows(file: Any, key: str, rows: slice) -> torch.Tensor:
    tensor: torch.Tensor = file.get_tensor(key) if rows == slice(None) else file.get_slice(key)[rows]
    return tensor


def _shape_of(file: Any, key: str) -> torch.Tensor:
    stored = file.get_slice(key)
    return torch.empty(stored.get_shape(), dtype=DTYPES[stored.get_dtype()], device="meta")


def _convert(
    model: Any, converter: Any, name: str, keys: Sequence[tuple[str, str]], read: Callable[[str], torch.Tensor]
) -> dict[str, torch.Tensor]:
    converter = copy.deepcopy(converter)
    for key, pattern in keys:
        converter.add_tensor(name, key, pattern, functools.partial(read, key))
    made = converter.convert(name, model=model, config=model.config)
    return {target: value[0] if isinstance(value, list) else value for target, value in made.items()}


def _converted_rows(convert: Any, files: Mapping[str, Any], target: str, rows: slice) -> torch.Tensor:
    tensor: torch.Tensor = convert(lambda key: files[key].get_tensor(key))[target][rows]
    return tensor


def _by_tensor(sources: Mapping[str, _Source], live: Mapping[str, torch.Tensor]) -> dict[torch.Tensor, _Source]:
    """A tied weight may be stored under either of its names, or under both."""
    found: dict[torch.Tensor, _Source] = {}
    for name, source in sources.items():
        earlier = found.setdefault(live[name], source)
        if earlier is not source and not torch.equal(earlier.read(slice(None)), source.read(slice(None))):
            raise CannotStream(f"its config ties {name} to another weight, and its files do not")
    return found


def _may_be_missing(model: Any, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in compat.optional_weight_patterns(model))
