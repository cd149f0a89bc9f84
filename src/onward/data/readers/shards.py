"""The headers of token shards: Megatron's `.bin` with its `.idx`, llm.c's `.bin`, and nanoGPT's, which has none."""

import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onward.data.readers.impostors import binary_format, check_is_not_placeholder
from onward.data.readers.opening import unreadable
from onward.errors import InputError

SHARD, INDEX = ".bin", ".idx"

_START_BYTES = 2**14
_BLOCK = 2**20
_COPY_AGAIN = "Copy or download it again."

_LLM_C_HEADER = 1024  # 256 numbers: the magic one, the version, the count of tokens, and zeros
_LLM_C_KINDS = {20240520: (1, "<u2"), 20240801: (7, "<u4")}  # by magic number: the version, and the tokens' dtype
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # the magic, the version, the dtype, the sequences, the documents' edges
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0e-\x1f\ufffd]")


class Shard(NamedTuple):
    path: Path
    format: str
    dtype: str
    offset: int  # of the first token, in bytes
    tokens: int
    index_path: Path | None = None  # Megatron's


def is_shard(path: Path) -> bool:
    return path.suffix.lower() == SHARD


def shard_named_by(path: Path) -> Path | None:
    """The `.bin` that a path stands for: itself, that of an index, or that of a prefix, as Megatron names it."""
    if not os.path.isfile(path):
        is_prefix = not os.path.lexists(path) and any(os.path.isfile(f"{path}{ending}") for ending in (SHARD, INDEX))
        return Path(f"{path}{SHARD}") if is_prefix else None
    if path.suffix.lower() == INDEX:
        return _beside(path, SHARD)
    return path if is_shard(path) else None


def _beside(path: Path, ending: str) -> Path:
    return path.with_suffix(ending.upper() if path.suffix.isupper() else ending)


def read_header(path: Path) -> Shard:
    index = _beside(path, INDEX)
    start, size = _start_of(path)
    if os.path.lexists(index):
        shard = _megatron(path, size, index)
    elif _has_llm_c_header(start):
        shard = _llm_c(path, start, size)
    else:
        shard = _nanogpt(path, start, size)
    if shard.tokens < 2:
        raise InputError(
            f"{path} holds {'one token' if shard.tokens else 'no tokens'}.", "Write it again, or remove it."
        )
    return shard


def _start_of(path: Path) -> tuple[bytes, int]:
    check_is_not_placeholder(path)
    try:
        with path.open("rb") as file:
            return file.read(_START_BYTES), os.fstat(file.fileno()).st_size
    except OSError as error:
        raise unreadable(path, error) from None


def _check_size(path: Path, size: int, expected: int, says: str) -> None:
    if size != expected:
        fault = "is cut off" if size < expected else "is too long"
        raise InputError(f"{path} {fault}: it ends at byte {size:,}, and {says} ends at {expected:,}.", _COPY_AGAIN)


def _has_llm_c_header(start: bytes) -> bool:
    """Its zeros show it even where its magic number is wrong."""
    if int.from_bytes(start[:4], "little") in _LLM_C_KINDS:
        return True
    return len(start) > _LLM_C_HEADER and any(start[:12]) and not any(start[12:_LLM_C_HEADER])


def _llm_c(path: Path, start: bytes, size: int) -> Shard:
    if size < _LLM_C_HEADER:
        _check_size(path, size, _LLM_C_HEADER, "llm.c's header")
    magic, version, tokens = struct.unpack_from("<iiI", start)
    if magic not in _LLM_C_KINDS:
        known = " or ".join(map(str, _LLM_C_KINDS))
        cause = f"{path}, byte 0: its header has the magic number {magic}, where llm.c's token shards have {known}."
        raise InputError(cause, "Give a shard of tokens, as llm.c's write_datafile makes it.")
    expected, dtype = _LLM_C_KINDS[magic]
    if version != expected:
        cause = f"{path}, byte 4: llm.c's header has the version {version}, and only {expected} is known."
        raise InputError(cause, "Write the shard again with llm.c's write_datafile.")
    end = _LLM_C_HEADER + tokens * np.dtype(dtype).itemsize
    _check_size(path, size, end, f"the last of the {tokens:,} tokens that its header counts")
    return Shard(path, "llm.c", dtype, _LLM_C_HEADER, tokens)


def _nanogpt(path: Path, start: bytes, size: int) -> Shard:
    """Any bytes can be read as such tokens, so what is plainly something else has to be ruled out."""
    other = binary_format(start)
    if start.startswith(b"\x93NUMPY"):
        other = "a NumPy file"
    elif start.startswith(_MEGATRON_MAGIC):
        other = "Megatron's index"
    elif len(start) >= 32 and not _CONTROL_CHARACTER.search(start.decode(errors="replace")[:-1]):
        other = "text"
    elif len(start) > 32 and not any(start):
        other = "zeros at its start, as an unfinished download or an unfilled array leaves them"
    if other:
        remedy = "Give text the ending of its format, and write tokens with NumPy's tofile, as uint16."
        raise InputError(f"{path} is not a token shard: it is {other}.", f"Unpack what is packed. {remedy}")
    if size % 2:
        raise InputError(f"{path} is cut off within a token: it has {size:,} bytes, and a token has 2.", _COPY_AGAIN)
    halves = np.frombuffer(start, "<u2")
    if len(halves) >= 32 and halves[1::2].max() < 16 <= halves[::2].max():
        raise InputError(
            f"{path} seems to hold tokens of 32 bits or more, and a file without a header or an index must have 16.",
            f"If it is Megatron's, put its {INDEX} beside it. Otherwise give it llm.c's header for 32-bit tokens.",
        )
    return Shard(path, "nanoGPT", "<u2", 0, size // 2)


def _megatron(path: Path, size: int, index: Path) -> Shard:
    dtype, lengths, offsets, _ = _index_arrays(index)
    width = np.dtype(dtype).itemsize
    end = int(offsets[-1]) + int(lengths[-1]) * width if len(lengths) else 0
    _check_size(path, size, end, f"the last sequence of {index.name}")
    return Shard(path, "Megatron", dtype, 0, size // width, index)


def _index_arrays(index: Path) -> tuple[str, NDArray[Any], NDArray[Any], NDArray[Any]]:
    """The tokens' dtype, each sequence's length and first byte, and each document's first sequence."""
    start, size = _start_of(index)
    if not _MEGATRON_MAGIC.startswith(start[: len(_MEGATRON_MAGIC)]):
        cause = f"{index}, byte 0: this is not Megatron's index, which starts with MMIDIDX."
        raise InputError(cause, "Write it again with preprocess_data.py, in the mmap format.")
    if size < _MEGATRON_HEADER.size:
        _check_size(index, size, _MEGATRON_HEADER.size, "its header")
    _, version, code, sequences, edges = _MEGATRON_HEADER.unpack_from(start)
    if version != 1:
        raise InputError(f"{index}, byte 9: it has the version {version}, and only 1 is known.", _COPY_AGAIN)
    if code not in _MEGATRON_DTYPES:
        cause = f"{index}, byte 17: its dtype {code} is not one of whole numbers, so these are not tokens."
        raise InputError(cause, "Give shards of token ids.")
    first = _MEGATRON_HEADER.size
    end = first + 12 * sequences + 8 * edges
    if sequences and size == end + sequences:
        raise InputError(f"{index} gives each sequence a mode, so its data is multimodal.", "Give shards of text.")
    _check_size(index, size, end, f"its list of {sequences:,} sequences")
    content = np.memmap(index, np.uint8, mode="r")
    _, lengths, offsets, documents = np.split(content, [first, first + 4 * sequences, first + 12 * sequences])
    return _MEGATRON_DTYPES[code], lengths.view("<i4"), offsets.view("<i8"), documents.view("<i8")


def indexed_starts(shard: Shard) -> Iterator[NDArray[np.int64]]:
    """Where Megatron's index starts each document, in blocks. The whole index is checked on the way."""
    assert shard.index_path is not None
    index, width = shard.index_path, np.dtype(shard.dtype).itemsize
    _, lengths, offsets, documents = _index_arrays(index)
    end = 0
    for first in range(0, len(lengths), _BLOCK):
        sizes = lengths[first : first + _BLOCK].astype(np.int64) * width
        ends = end + np.cumsum(sizes)
        if len(wrong := np.flatnonzero((offsets[first : first + _BLOCK] != ends - sizes) | (sizes < 0))):
            cause = f"{index}, sequence {first + wrong[0]:,}: it does not start where the one before it ends."
            raise InputError(cause, _COPY_AGAIN)
        end = int(ends[-1])
        if len(documents) < 2:  # a writer that never ends a document means each sequence for one
            yield (ends - sizes) // width
    before = 0
    for first in range(0, len(documents), _BLOCK):
        numbers = np.array(documents[first : first + _BLOCK])
        if len(wrong := np.flatnonzero((np.diff(numbers, prepend=before) < 0) | (numbers > len(lengths)))):
            cause = f"{index}, document {first + wrong[0]:,}: its first sequence is out of order or out of range."
            raise InputError(cause, _COPY_AGAIN)
        before = int(numbers[-1])
        if len(documents) >= 2:
            yield offsets[numbers[numbers < len(lengths)]] // width
