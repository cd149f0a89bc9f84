"""Seeds and shuffles as pure functions, the same on every machine and under every version of NumPy."""

import numpy as np
import xxhash
from numpy.typing import NDArray

_ROUNDS = 8


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed. Hashed, since sums such as `seed + epoch` give different runs the same numbers."""
    return xxhash.xxh3_64_intdigest("\x00".join(map(str, parts)).encode()) >> 1


def shuffled(positions: NDArray[np.int64], size: int, seed: int) -> NDArray[np.int64]:
    """What stands at `positions` in the seed's permutation of `range(size)`, which is never built.

    A Feistel network permutes a range of 4**k numbers, and is applied again to whatever lands past `size`.
    """
    half_bits = max(2, ((size - 1).bit_length() + 1) // 2)
    keys = [np.uint64(derive_seed(seed, round_)) for round_ in range(_ROUNDS)]
    values = positions.astype(np.uint64)
    outside = np.ones(len(values), dtype=bool)
    while outside.any():
        values[outside] = _feistel(values[outside], half_bits, keys)
        outside = values >= size
    return values.astype(np.int64)


def _feistel(values: NDArray[np.uint64], half_bits: int, keys: list[np.uint64]) -> NDArray[np.uint64]:
    shift, mask = np.uint64(half_bits), np.uint64(2**half_bits - 1)
    left, right = values >> shift, values & mask
    for key in keys:
        mixed = (right + key) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0x94D049BB133111EB)
        left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
    return np.asarray((left << shift) | right)
