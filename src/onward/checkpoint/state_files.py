"""The files of state in one checkpoint: a JSON tree for each rank, and one table of all tensors."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onward.atomic_io import FileEntry, json_bytes, write_file
from onward.checkpoint.manifest import Checkpoint
from onward.checkpoint.migration import migrate_state
from onward.checkpoint.safetensors_io import (
    DTYPE_CODES,
    StoredTensor,
    TensorReader,
    byte_blocks,
    into_shards,
    write_safetensors,
)
from onward.checkpoint.serialization import StateEncoder, decode
from onward.checksums import new_checksum
from onward.distributed.dtensor import local_part

TENSOR_TABLE = "tensors.json"


def _state_file(rank: int) -> str:
    return f"state-{rank:05d}.json"


@dataclass(frozen=True)
class RankFiles:
    files: dict[str, FileEntry]
    tensors: dict[str, dict[str, Any]]


def write_rank(folder: Path, rank: int, states: Mapping[str, Any]) -> RankFiles:
    encoder = StateEncoder(rank)
    trees = {name: encoder.encode(state, name) for name, state in states.items()}
    written = RankFiles({_state_file(rank): write_file(folder / _state_file(rank), [json_bytes(trees)])}, {})
    parts = {key: local_part(tensor) for key, tensor in encoder.tensors.items()}
    for number, shard in enumerate(into_shards({key: part for key, (part, _) in parts.items()})):
        name = f"tensors-{rank:05d}-{number:03d}.safetensors"
        written.files[name] = write_safetensors(folder / name, shard)
        for key, part in shard.items():
            whole = encoder.tensors[key]
            written.tensors[key] = {
                "dtype": DTYPE_CODES[whole.dtype],
                "shape": list(whole.shape),
                "device": whole.device.type,
                "pieces": [{"file": name, "rank": rank, "offsets": list(parts[key][1]), "shape": list(part.shape)}],
            }
    return written


def tensor_table(ranks: Sequence[RankFiles]) -> dict[str, dict[str, Any]]:
    table: dict[str, dict[str, Any]] = {}
    for written in ranks:
        for key, entry in written.tensors.items():
            table.setdefault(key, {**entry, "pieces": []})["pieces"] += entry["pieces"]
    return table


class CheckpointReader:
    """A verified checkpoint's state, as one rank sees it. Tensors are read only when they are asked for."""

    def __init__(self, checkpoint: Checkpoint, rank: int = 0, provide: Callable[[Path], None] | None = None) -> None:
        self.checkpoint = checkpoint
        manifest = checkpoint.manifest()
        self.ranks: int = manifest["ranks"]
        self.trees = migrate_state(checkpoint.read_json(_state_file(rank % self.ranks)), manifest["format_version"])
        self._reader = TensorReader(checkpoint.path, provide)

    @functools.cached_property
    def _table(self) -> dict[str, Any]:
        table: dict[str, Any] = self.checkpoint.read_json(TENSOR_TABLE)
        return table

    def find(self, key: str) -> StoredTensor:
        return StoredTensor(key, self._table[key], self._reader)

    def state(self, name: str, *, lazy: bool = False) -> Any:
        return decode(self.trees[name], self.find, lazy=lazy)

    def tensors_under(self, name: str) -> dict[str, StoredTensor]:
        """The tensors of that state, whichever rank wrote them."""
        return {key.removeprefix(f"{name}/"): self.find(key) for key in self._table if key.startswith(f"{name}/")}


def checksum_of(value: Any) -> str:
    """The checksum of any value that can be stored. Of a sharded tensor, it covers this rank's part."""
    encoder = StateEncoder()
    checksum = new_checksum(json_bytes(encoder.encode(value, "")))
    for tensor in encoder.tensors.values():
        checksum.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        for block in byte_blocks(local_part(tensor)[0]):
            checksum.update(block)
    return checksum.hexdigest()
