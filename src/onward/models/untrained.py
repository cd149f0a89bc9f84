"""Finds the rows of an embedding or an output layer that training has never reached.

A token that is never a target gets the same gradient as every other such token, and weight decay takes away what told
their rows apart at the start. So the rows end up all but equal, or all but zero. No hidden state can then make one of
those tokens likelier than its twins, whatever an adapter learns.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from safetensors import safe_open
from transformers.modeling_utils import load_state_dict

from onward.models.files import ModelFiles
from onward.models.sharded_load import module_names

# As a share of a row's usual distance from the mean. In SmolLM2, GPT-2 and Pythia an untrained row is within 0.07 of
# another. The turn markers of SmolLM2-Instruct, which tuning alone has trained, are 0.17 away, and words 0.25 or more.
_ALIKE = 0.1
_SKETCH_WIDTH = 64  # a random projection to this many columns keeps distances within about a tenth
_FIRST_COLUMNS = 16
_BLOCK_NUMBERS = 2**21  # of the table at a time
_TILE = 512  # rows against as many others at a time, so that their distances stay in the processor's cache


def untrained_rows(files: ModelFiles, skeleton: Any, layer: str, tokens: Sequence[int]) -> list[int]:
    """Those of `tokens` whose row of this layer is untrained, as the model's files hold it."""
    tensors = skeleton.state_dict(keep_vars=True)
    weight = tensors[f"{layer}.weight"]
    stored = {name: key for key, (name, _) in module_names(skeleton, files.headers).items() if tensors[name] is weight}
    if not stored:  # loading says that the weight is missing
        return []
    key = stored.get(f"{layer}.weight") or next(iter(stored.values()))  # a tied weight has either name
    size, width = files.headers[key].shape
    return rows_like_others(_sketch(_reader(files, key), size, width), [token for token in tokens if token < size])


def _reader(files: ModelFiles, key: str) -> Callable[[slice], Any]:
    path = next(path for path in files.weights() if key in files.read_headers([path]))
    if path.suffix != ".safetensors":
        return load_state_dict(path, weights_only=True)[key].__getitem__
    # The pages of a mapped file stay resident while it is open, so each block maps it anew.
    return lambda rows: safe_open(path, "pt").get_slice(key)[rows]


def _sketch(read: Callable[[slice], torch.Tensor], size: int, width: int) -> torch.Tensor:
    projection = torch.eye(width)
    if width > _SKETCH_WIDTH:
        projection = torch.randn(width, _SKETCH_WIDTH, generator=torch.Generator().manual_seed(0))
    step = max(1, _BLOCK_NUMBERS // width)
    blocks = (slice(start, min(size, start + step)) for start in range(0, size, step))
    return torch.cat([read(rows).float() @ projection for rows in blocks])


def rows_like_others(table: torch.Tensor, tokens: Sequence[int]) -> list[int]:
    """Those of `tokens` whose row can hardly be told from another row, or from zero."""
    centred, ids = table - table.mean(0), torch.tensor(tokens, dtype=torch.long)
    limit = _ALIKE**2 * centred.square().sum(1).median()
    # Rows that are apart in a few columns are apart in all, which spares most of the work.
    suspects = ids[_nearest(centred[:, :_FIRST_COLUMNS].contiguous(), ids) <= limit]
    twins = suspects[_nearest(centred, suspects) <= limit]
    return ids[torch.isin(ids, twins) | (table[ids].square().sum(1) <= limit)].tolist()


def _nearest(table: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """The squared distance from each of these rows to the nearest other row."""
    squares, nearest = table.square().sum(1), torch.full((len(ids),), torch.inf)
    for some, least in zip(ids.split(_TILE), nearest.split(_TILE), strict=True):
        rows = table[some]
        for start in range(0, len(table), _TILE):
            others = slice(start, start + _TILE)
            distances = torch.addmm(squares[others], rows, table[others].T, alpha=-2)  # less the row's own square
            is_here = some // _TILE == start // _TILE
            distances[is_here, some[is_here] - start] = torch.inf
            torch.minimum(least, distances.amin(1), out=least)
    return nearest + squares[ids]
