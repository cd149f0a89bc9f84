"""`hf:` entries, through the `datasets` library."""

from pathlib import Path
from typing import Any

from onward.errors import InputError, import_extra
from onward.settings.values import DataEntry

HUB_PREFIX = "hf:"
_TRAINING_SPLITS = ("train",)
_HELD_OUT_SPLITS = ("validation", "test")


def load_data_set(entry: DataEntry, *, held_out: bool) -> Any:
    datasets = import_extra("datasets", "datasets", f"Reading {entry.path}")
    name = entry.path.removeprefix(HUB_PREFIX)
    saved = any((Path(name) / marker).is_file() for marker in ("state.json", "dataset_dict.json"))
    if saved and (entry.subset or entry.revision):
        raise InputError(f"{entry.path} was written by save_to_disk: it has no subset or revision.", "Leave them out.")
    try:
        if saved:
            loaded = datasets.load_from_disk(name)
        else:
            loaded = datasets.load_dataset(name, entry.subset, split=entry.split, revision=entry.revision)
    except Exception as error:  # the library has no base class for its own, and lets those of its readers through
        cause = " ".join(str(error.__cause__ or error).split())
        raise InputError(
            f"Cannot load {entry.path}: {cause}", "Check its name, subset, split and revision, and your access to it."
        ) from None
    if not isinstance(loaded, dict):
        if saved and entry.split:
            raise InputError(f"{entry.path} is a single split.", "Leave split out.")
        return loaded
    wanted = (entry.split,) if entry.split else _HELD_OUT_SPLITS if held_out else _TRAINING_SPLITS
    for split in wanted:
        if split in loaded:
            return loaded[split]
    raise InputError(
        f"{entry.path} has no split named {' or '.join(wanted)}.",
        f"Give the entry a split, in the config: one of {', '.join(loaded)}.",
    )


def class_names(data_set: Any) -> dict[str, dict[int, str]]:
    """For each column of numbered classes, their names."""
    features = data_set.features or {}
    return {key: dict(enumerate(feature.names)) for key, feature in features.items() if hasattr(feature, "int2str")}
