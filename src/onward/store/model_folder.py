"""A folder that holds a finished model: `final/`, or the target of `onward export`."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from onward import atomic_io
from onward.errors import InputError
from onward.store.folder import MODEL_CONFIGS, remove_model


@contextlib.contextmanager
def writing_model(folder: Path) -> Iterator[Path]:
    """Gives an empty folder to fill. When the block ends, its files become the model in `folder`."""
    with atomic_io.writing(folder):
        remove_model(folder)
        staging = folder / ".onward-partial"
        staging.mkdir(parents=True)
        yield staging
        for path in sorted(staging.iterdir(), key=lambda path: path.name in MODEL_CONFIGS):
            atomic_io.sync(path)
            path.rename(folder / path.name)
        staging.rmdir()
        atomic_io.sync(folder)


def check_export_target(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or os.listdir(folder)):
        raise InputError(f"{folder} exists and is not empty.", "Give --to a new folder, or remove that one.")
