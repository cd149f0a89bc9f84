"""`hf:` entries and `Dataset` objects, through the `datasets` library."""

import os
import re
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from onward.data.readers import arrow
from onward.data.readers.impostors import check_is_not_placeholder
from onward.data.readers.parquet import BATCH_ROWS
from onward.data.rows import Reading
from onward.errors import InputError, OnwardError, TemporaryError, import_extra
from onward.settings.values import DataEntry
from onward.stages import stage

HUB_PREFIX = "hf:"
_TRAINING_SPLITS = ("train",)
_HELD_OUT_SPLITS = ("validation", "test")
_COMMIT = re.compile(r"[0-9a-f]{40}")


def follows_main(entry: DataEntry) -> bool:
    return entry.revision in (None, "main")


def local_folder(entry: DataEntry) -> Path | None:
    folder = Path(os.path.expanduser(entry.path.removeprefix(HUB_PREFIX)))
    return folder if folder.is_dir() else None


def load_split(entry: DataEntry, *, held_out: bool, commit: str | None = None) -> tuple[Any, str | None]:
    """The entry's split, and its commit if it is from the Hub. `commit` stands for the main branch."""
    datasets = import_extra("datasets", "datasets", f"Reading {entry.path}")
    folder = local_folder(entry)
    saved = folder is not None and any((folder / name).is_file() for name in ("state.json", "dataset_dict.json"))
    if saved and (entry.subset or entry.revision):
        raise InputError(f"{entry.path} was written by save_to_disk: it has no subset or revision.", "Leave them out.")
    found, revision = None, commit if commit and follows_main(entry) else entry.revision
    try:
        with stage(f"Loading {entry.path}", has_own_bars=True):
            if saved:
                loaded = datasets.load_from_disk(str(folder))
            elif folder:
                _check_files(datasets, folder, entry)
                loaded = datasets.load_dataset(str(folder), entry.subset, split=entry.split)
            else:
                loaded, found = _from_hub(datasets, entry, revision)
    except OnwardError:
        raise
    except Exception as error:  # the library has no base class for its own, and lets those of its readers through
        raise _explained(error, entry, offline=datasets.config.HF_HUB_OFFLINE) from None
    if not isinstance(loaded, dict):
        if saved and entry.split:
            raise InputError(f"{entry.path} is a single split.", "Leave split out.")
        return loaded, found
    default = _HELD_OUT_SPLITS if held_out else _TRAINING_SPLITS
    wanted = (entry.split,) if entry.split else default
    for split in wanted:
        if split in loaded:
            return loaded[split], found
    raise InputError(
        f"{entry.path} has no split named {' or '.join(wanted)}.",
        f"Give the entry a split, in the config: one of {', '.join(loaded)}.",
    )


def _check_files(datasets: Any, folder: Path, entry: DataEntry) -> None:
    """The library reads a clone's pointers as three lines of text."""
    files = datasets.load_dataset_builder(str(folder), entry.subset).config.data_files or {}
    for names in files.values():
        for name in filter(os.path.isfile, names):
            check_is_not_placeholder(Path(name))


def _from_hub(datasets: Any, entry: DataEntry, revision: str | None) -> tuple[Any, str | None]:
    name = entry.path.removeprefix(HUB_PREFIX)
    loaded = datasets.load_dataset(name, entry.subset, split=entry.split, revision=revision)
    first = next(iter(loaded.values())) if isinstance(loaded, dict) else loaded
    # The library keeps a dataset in SUBSET/VERSION/COMMIT.
    folder = Path(first.cache_files[0]["filename"]).parent if first.cache_files else Path()
    if not _COMMIT.fullmatch(folder.name):
        return loaded, None
    wanted = _known_commit(name, revision)
    if wanted in (None, folder.name):
        return loaded, folder.name

    # Where the Hub does not answer, the library takes the newest commit in its cache, whichever was asked for.
    if not (folder.parent / str(wanted)).is_dir():
        raise ConnectionError(f"the Hub cannot be reached, and the commit {wanted} is not in the cache")
    from datasets.packaged_modules.cache.cache import Cache

    cached = Cache(
        repo_id=name,
        dataset_name=name.rpartition("/")[2],
        config_name=folder.parent.parent.name,
        version=folder.parent.name,
        hash=wanted,
    )
    return cached.as_dataset(entry.split), wanted


def _known_commit(name: str, revision: str | None) -> str | None:
    """What a branch or a tag stood for when the Hub last answered."""
    if revision is None or _COMMIT.fullmatch(revision):
        return revision
    card = try_to_load_from_cache(name, "README.md", revision=revision, repo_type="dataset")
    return Path(card).parent.name if isinstance(card, str) else None


def _explained(error: Exception, entry: DataEntry, *, offline: bool) -> OnwardError:
    temporary = next(filter(_is_temporary, _causes(error)), None)
    cause = " ".join(str(temporary or error.__cause__ or error).split())
    message = f"Cannot load {entry.path}: {cause}"
    if temporary is None:
        return InputError(message, "Check its name, subset, split and revision, and your access to it.")
    if offline:
        return InputError(message, "Load it once without HF_HUB_OFFLINE, so that it is in the cache.")
    return TemporaryError(message, "The Hub is busy or cannot be reached. Run the same command again later.")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _is_temporary(error: BaseException) -> bool:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status is not None:
        return bool(status in (408, 429) or status >= 500)
    # By name, since releases of huggingface_hub differ in their HTTP client.
    is_transport = any(base.__name__ == "TransportError" for base in type(error).__mro__)
    return is_transport or isinstance(error, ConnectionError | TimeoutError)


def describe_view(dataset: Any) -> str:
    """All that decides the rows of a freshly loaded dataset, besides its files and its split."""
    return repr([version("datasets"), dataset.features.to_dict(), dataset.format])


def dataset_rows(dataset: Any, reading: Reading) -> Iterator[Any]:
    """The stored values, whatever format the dataset shows them in. Images and audio are not decoded."""
    shown = getattr(dataset, "format", None)
    if shown is None or shown["type"] == "custom":  # a stream or a transform gives rows that are not stored
        return _computed_rows(dataset)
    if not shown["output_all_columns"]:
        dataset = dataset.select_columns([name for name in dataset.column_names if name in shown["columns"]])
    return arrow.plain_rows(dataset.with_format("arrow").iter(BATCH_ROWS), dataset.features.to_dict(), reading)


def _computed_rows(dataset: Any) -> Iterator[dict[str, Any]]:
    classes = class_names(dataset)
    for record in dataset:
        row = {key: _without_nulls(item.tolist() if hasattr(item, "tolist") else item) for key, item in record.items()}
        for column, names in classes.items():
            if isinstance(row.get(column), int):
                row[column] = arrow.class_name(row[column], names)
        yield row


def _without_nulls(value: Any) -> Any:
    """Arrow gives every nested object each key that any of them has, which a template would print as null."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    return value


def class_names(dataset: Any) -> dict[str, list[str]]:
    """For each column of numbered classes, their names in order."""
    features = dataset.features
    return arrow.class_names(features.arrow_schema, features.to_dict()) if features else {}
