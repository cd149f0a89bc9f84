"""One checksum for all files: XXH3 in 128 bits, which keeps up with any disk. It finds accidents, not forgeries."""

from collections.abc import Iterable
from pathlib import Path

import xxhash

new_checksum = xxhash.xxh3_128
_BLOCK_BYTES = 2**20


def checksum_of_files(paths: Iterable[Path]) -> str:
    """Of the content alone, so that moving or renaming a file is no change."""
    checksum = new_checksum()
    block = memoryview(bytearray(_BLOCK_BYTES))
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while count := file.readinto(block):
                checksum.update(block[:count])
    return checksum.hexdigest()
