"""What `model` names: a model, a LoRA adapter on one, or a finished run, which stands for its `final/`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from onward.checkpoint.manifest import MANIFEST
from onward.checkpoint.migration import restated_fingerprints
from onward.checkpoint.model_folder import FINAL, faults_of_final
from onward.checkpoint.run_record import Origins, RunRecord, read_record
from onward.errors import InputError
from onward.models.adapter import Adapter, read_adapter
from onward.models.files import ADAPTER_CONFIG, CONFIG, ModelFiles, find_files
from onward.settings.schema import Settings


@dataclass(frozen=True)
class EarlierRun:
    """The run whose `final/` the model is."""

    folder: Path
    record: RunRecord
    origins: Origins


@dataclass(frozen=True)
class ModelSource:
    files: ModelFiles  # of the whole model, or of the adapter's base
    adapter: Adapter | None = None
    run: EarlierRun | None = None

    def check_base(self, checksum: str) -> None:
        """An adapter on other weights than those that it was trained on would be wrong in silence."""
        if self.adapter is None or self.run is None or self.run.origins.commits.get("model"):
            return
        present, folders = {"model": checksum}, {"model": self.files.folder}
        if restated_fingerprints(self.run.record, present, folders, self.run.folder).get("model") != checksum:
            raise InputError(
                f"{self.files.name} has changed since the adapter in {self.run.folder} was trained on it.",
                "Put that model back. To use the adapter on this one all the same, copy it out of its run.",
            )


def find_source(settings: Settings, commits: Mapping[str, str], base: str | None = None) -> ModelSource:
    """`base` is where an earlier launch found the adapter's base. None of the model's code is run."""
    has_own_tokenizer = settings.tokenizer in (None, settings.model)
    options = {"with_code": settings.trust_remote_code, "with_tokenizer": has_own_tokenizer}
    name = model_folder("model", settings.model)
    revision = commits.get("adapter") or commits.get("model") or settings.model_revision
    files = find_files("model", name, revision, **options)
    if settings.from_scratch and (files.is_adapter or name != settings.model):
        raise InputError(
            f"from_scratch would throw away the trained weights of {settings.model}.",
            "Set from_scratch to false to go on from them. For a new model, give a folder with a config.json.",
        )
    run = None if files.commit else _run_of(files.folder)
    if not files.is_adapter:
        return ModelSource(files, run=run)
    adapter = read_adapter(files, in_4bit=bool(run and run.record.settings["load_in_4bit"]))
    base_name, base_revision = _base_of(adapter, run, base)
    try:
        found = find_files("its base", base_name, commits.get("model") or base_revision, **options)
    except InputError as error:
        raise InputError(
            f"{settings.model} is an adapter, and {error.cause}",
            f"{error.remedy} Its base is named by base_model_name_or_path, in {files.folder / ADAPTER_CONFIG}.",
        ) from None
    if not (found.folder / CONFIG).is_file():
        raise InputError(
            f"{settings.model} is an adapter, and its base {found.name} is not a whole model: it has no {CONFIG}.",
            f"Set base_model_name_or_path in {files.folder / ADAPTER_CONFIG} to the model that it was trained on.",
        )
    return ModelSource(found, adapter, run)


def model_folder(key: str, name: str) -> str:
    """`name` itself, unless it is a run's folder. `key` is the setting that gave it."""
    path = Path(name).expanduser()
    if any((path / config).is_file() for config in (CONFIG, ADAPTER_CONFIG)) or not (record := read_record(path)):
        return name
    if record.origins is None:
        raise InputError(
            f"{key}: {name} is a run of a custom loop, so onward does not know its model.",
            "Save the model in that script, and give its folder.",
        )
    export = f"`onward export {name} --to FOLDER`, and give that folder"
    if (path / MANIFEST).is_file():
        raise InputError(f"{key}: {name} is a checkpoint, which its run may delete.", f"Run {export}.")
    if record.status != "complete":
        raise InputError(
            f"{key}: the run in {name} is not complete, so its weights may still change.",
            f"Finish it, or run {export}.",
        )
    if faults := faults_of_final(path, record, by_size_only=True):
        raise InputError(f"{key}: the run in {name} has lost its model: {faults[0]}.", f"Run {export}.")
    return os.path.join(name, FINAL)


def _run_of(folder: Path) -> EarlierRun | None:
    folder = folder.resolve()
    record = read_record(folder.parent) if folder.name == FINAL else None
    return EarlierRun(folder.parent, record, record.origins) if record and record.origins else None


def _base_of(adapter: Adapter, run: EarlierRun | None, earlier: str | None) -> tuple[str, str | None]:
    """Its name and revision. An adapter's config may hold a relative path, and a run's record holds the full one."""
    if run and (commit := run.origins.commits.get("model")):
        return run.origins.model, commit
    paths = [path for path in (earlier, run and run.origins.model) if path and os.path.isabs(path)]
    existing = [path for path in (*paths, adapter.base) if Path(path).expanduser().is_dir()]
    # What was a folder is never looked for on the Hub, where the name may be anyone's.
    return next(iter([*existing, *paths]), adapter.base), adapter.config.get("revision")
