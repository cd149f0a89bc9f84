"""Writes a model's weights and config from a checkpoint's tensors, one tensor at a time."""

import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from onward import atomic_io, compat
from onward.checkpoint.safetensors_io import LazyTensor, StoredTensor, Writable, into_shards, write_safetensors
from onward.errors import InputError
from onward.models.companions import without_paths
from onward.models.dtypes import SavedDtypes
from onward.models.loading import config_parts


def _on_host(stored: StoredTensor) -> torch.Tensor:
    return stored.read_into(torch.empty(stored.shape, dtype=stored.dtype))


def write_weights(
    folder: Path, skeleton: Any, tensors: Mapping[str, StoredTensor | torch.Tensor], dtypes: SavedDtypes
) -> None:
    parameters = dict(skeleton.named_parameters())
    if missing := [name for name in parameters if name not in tensors]:
        raise InputError(f"The checkpoint has no {missing[0]}.", "Export it with the model that it was trained from.")

    def dtype_of(name: str) -> torch.dtype:
        return dtypes.of(skeleton, name) if name in parameters else tensors[name].dtype

    def read(name: str) -> torch.Tensor:
        tensor = tensors[name]
        whole = _on_host(tensor) if isinstance(tensor, StoredTensor) else tensor
        return whole.to(dtype_of(name))

    shapes = {name: torch.empty(tensor.shape, dtype=dtype_of(name), device="meta") for name, tensor in tensors.items()}
    shards = into_shards(_as_published(skeleton, shapes, read))
    if len(shards) == 1:
        write_safetensors(folder / "model.safetensors", shards[0])
        return
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        write_safetensors(folder / (name := f"model-{number:05d}-of-{len(shards):05d}.safetensors"), shard)
        places |= dict.fromkeys(shard, name)
    index = {"metadata": {"total_size": sum(shape.nbytes for shape in shapes.values())}, "weight_map": places}
    atomic_io.write_file(folder / "model.safetensors.index.json", [atomic_io.json_bytes(index)])


def _as_published(
    skeleton: Any, shapes: Mapping[str, torch.Tensor], read: Callable[[str], torch.Tensor]
) -> dict[str, Writable]:
    """Under the names that the architecture's files use, which for experts are not those of the module."""
    revert = compat.revert_weight_conversion
    renamed = revert(skeleton, dict(shapes))
    if renamed.keys() != shapes.keys():
        converted = functools.lru_cache(maxsize=1)(lambda name: revert(skeleton, {name: read(name)}))
        try:
            sources = {key: name for name in shapes for key in revert(skeleton, {name: shapes[name]})}
        except (RuntimeError, ValueError, KeyError):
            sources = {}
        # Where a file's tensor joins several of the module's, the module's own names stay; transformers reads both.
        if sources.keys() == renamed.keys() and set(sources.values()) == shapes.keys():
            return {
                key: LazyTensor(renamed[key].shape, renamed[key].dtype, lambda k=key, n=name: converted(n)[k])  # type: ignore[misc]
                for key, name in sources.items()
            }
    return {name: LazyTensor(shape.shape, shape.dtype, functools.partial(read, name)) for name, shape in shapes.items()}


def write_adapter_weights(folder: Path, adapted: Any, tensors: Mapping[str, StoredTensor], dtype: torch.dtype) -> None:
    from peft import get_peft_model_state_dict

    trained = {name: _on_host(tensors[name]).to(dtype) for name, p in adapted.named_parameters() if p.requires_grad}
    state = get_peft_model_state_dict(adapted, adapted.state_dict() | trained, save_embedding_layers=False)
    write_safetensors(folder / "adapter_model.safetensors", {k: v for k, v in state.items() if not v.is_meta})


def adapter_config(adapted: Any, base: str, commit: str | None) -> bytes:
    config = adapted.peft_config["default"].to_dict()
    config |= {"base_model_name_or_path": base, "revision": commit, "inference_mode": True}
    return json.dumps(config, indent=2, sort_keys=True, default=sorted).encode()


def model_config(model: Any, dtype: torch.dtype, *, with_code: bool) -> bytes:
    model.config.architectures = [type(model).__name__]
    for part in config_parts(model.config):
        part.dtype = dtype
    config = without_paths(json.loads(model.config.to_json_string()))
    config.pop("transformers_weights", None)  # the name of the base's file
    if not with_code:  # transformers' own classes were trained, and the code is not copied
        config.pop("auto_map", None)
    return json.dumps(config, indent=2, sort_keys=True).encode() + b"\n"
