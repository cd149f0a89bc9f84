"""Whether a job is the one that its folder holds, and what to do if it is not."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onward.core.keeper import Keeper
from onward.data.tokenizer import BYTES
from onward.errors import InputError, OnwardError
from onward.recipe.inputs import Inputs
from onward.settings.schema import BATCH_KEYS, LENGTH_KEYS, ResultSettings, Settings
from onward.store.changes import differences
from onward.store.checkpoints import read_manifest
from onward.store.record import Change, Origins, RunRecord

TOKENS = "tokens"  # the fingerprint of the examples, as against those of the files that they are made from
BRANCH = "resume_from_checkpoint"
# These name files, which count by their content: moving one is no change.
_PLACES = ("model", "model_revision", "tokenizer", "data", "eval_data", "chat_template", BRANCH)
_ALTERNATIVES = (LENGTH_KEYS, BATCH_KEYS, ("model", "model_revision"))
# A change of any of these may give other tokens.
_TOKEN_KEYS = {
    *("model", "from_scratch", "trust_remote_code", "tokenizer", "chat_template", "eos_token", "task", "train_on"),
    *("data", "eval_data", "eval_fraction", "max_samples", "max_length", "batch_tokens", "seed"),
    *(key for key in ResultSettings.model_fields if key.endswith("_field")),
}


def pinned_commits(settings: Settings, stored: RunRecord | None) -> dict[str, str]:
    """The Hub commits of the first start, for as long as the settings name the same things."""
    if stored is None or stored.origins is None:
        return {}
    same = {key: stored.settings[key] == getattr(settings, key) for key in ("model", "model_revision", "tokenizer")}
    same["model"] &= same["model_revision"]
    return {key: commit for key, commit in stored.origins.commits.items() if same.get(key, True)}


def origins_of(inputs: Inputs, new_weights: list[str]) -> Origins:
    template = inputs.settings.chat_template
    return Origins(
        model=inputs.blueprint.files.name,
        tokenizer=inputs.tokenizer_files.name if inputs.tokenizer_files else BYTES,
        chat_template=str(Path(template).absolute()) if template and Path(template).exists() else template,
        system_prompt=inputs.data.system_prompt,
        commits=inputs.commits | inputs.data.commits,
        labels=list(inputs.data.label_names),
        pretokenized=inputs.data.pretokenized,
        forms=list(inputs.data.forms),
        new_weights=new_weights,
    )


def fingerprints_of(inputs: Inputs) -> dict[str, str]:
    model = inputs.model_fingerprints(with_weights=not inputs.settings.from_scratch)
    return {**model, TOKENS: inputs.data.source.fingerprint, **inputs.data.fingerprints}


def admit(keeper: Keeper, settings: Settings, fingerprints: dict[str, Any]) -> None:
    """Leaves the keeper ready to start, to carry on, to branch or to replace; or refuses."""
    values = settings.model_dump(mode="json")
    if keeper.stored:
        if keeper.stored.settings and keeper.stored.origins is None:
            raise InputError(f"{keeper.folder} holds a run of one's own loop.", "Choose another output_dir.")
        origin = keeper.stored.fingerprints.get(BRANCH)
        fingerprints[BRANCH] = _branch_point(settings) or origin
        found = _changes(keeper.stored, values, fingerprints)
        if settings.overwrite_output_dir and set(found) - _allowed(settings):
            keeper.start_over()
        else:
            # Only now, since a library's upgrade must not make a requeued command overwrite its own run.
            found |= _other_tokens(keeper.stored, fingerprints, found)
            way = "" if settings.overwrite_output_dir else "set overwrite_output_dir or "
            _admit(keeper, found, settings, f" To start afresh, {way}choose another output_dir.")
    if keeper.stored is None:
        fingerprints[BRANCH] = None
        if settings.resume_from_checkpoint:
            keeper.branch_from(Path(settings.resume_from_checkpoint))
            assert keeper.stored is not None and keeper.checkpoint is not None
            if keeper.stored.origins is None:
                raise InputError(
                    f"{keeper.checkpoint.path} was written by one's own loop, so onward train cannot branch from it.",
                    "Pass resume_from_checkpoint to onward.Run in that script.",
                )
            fingerprints[BRANCH] = keeper.checkpoint.manifest()["checksum"]
            found = _changes(keeper.stored, values, fingerprints)
            found |= _other_tokens(keeper.stored, fingerprints, found)
            _admit(keeper, {key: change for key, change in found.items() if key != BRANCH}, settings, "")
    keeper.record.settings = values
    keeper.record.fingerprints = {key: value for key, value in fingerprints.items() if value}


def _admit(keeper: Keeper, found: Mapping[str, Change], settings: Settings, or_else: str) -> None:
    keeper.admit(found, _allowed(settings), f"--allow-changes {{keys}}.{or_else}")


def _allowed(settings: Settings) -> set[str]:
    allowed = set(settings.allow_changes)
    return allowed.union(*(keys for keys in _ALTERNATIVES if allowed.intersection(keys)))


def _branch_point(settings: Settings) -> str | None:
    """None also where the parent's checkpoint is gone: a branch with a checkpoint of its own no longer needs it."""
    try:
        return (
            str(read_manifest(Path(settings.resume_from_checkpoint))["checksum"])
            if settings.resume_from_checkpoint
            else None
        )
    except OnwardError:
        return None


def _changes(stored: RunRecord, values: Mapping[str, Any], fingerprints: Mapping[str, Any]) -> dict[str, Change]:
    if not stored.settings:  # nothing readable is left of the run
        return {}
    # A key that came after the run was stored had its default then.
    old = {key: stored.settings.get(key, field.default) for key, field in ResultSettings.model_fields.items()}
    found = differences(*({key: side[key] for key in old if key not in _PLACES} for side in (old, values)))
    for key, change in differences(stored.fingerprints, fingerprints).items():
        if key != TOKENS:
            found[key] = Change(old=_named(old, key, change.old), new=_named(values, key, change.new))
    for key in ("data", "eval_data"):
        before, after = ([_how_read(entry) for entry in side[key]] for side in (old, values))
        if before != after and key not in found:
            found[key] = Change(old=before, new=after)
    return found


def _other_tokens(stored: RunRecord, fingerprints: Mapping[str, Any], found: Mapping[str, Change]) -> dict[str, Change]:
    """A change of the examples that no change of a file or a setting explains."""
    old, new = stored.fingerprints.get(TOKENS), fingerprints[TOKENS]
    if old in (None, new) or _TOKEN_KEYS.intersection(found):
        return {}
    cause = "the files are the same, so the version of a library may have changed"
    return {"data": Change(old=f"tokenized as {old[:10]}", new=f"tokenized as {new[:10]} ({cause})")}


def _how_read(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entry.items() if value is not None and key not in ("path", "name", "revision")}


def _named(values: Mapping[str, Any], key: str, checksum: str | None) -> str | None:
    place = values[key] or values["model"]
    name = ", ".join(entry["path"] for entry in place) if isinstance(place, list) else place
    return checksum and f"{name} (content {checksum[:10]})"
