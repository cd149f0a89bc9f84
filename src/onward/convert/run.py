"""From an old config's file to the new one's."""

from pathlib import Path
from typing import Any

from onward import atomic_io
from onward.convert import axolotl, leftovers, llamafactory, llamafactory_v1, trl
from onward.convert.conversion import Conversion
from onward.convert.reading import read_old
from onward.convert.writing import config_text, is_untouched, listed
from onward.errors import InputError
from onward.settings.foreign import peer_of
from onward.settings.load import load_settings


def convert_config(
    source: Path, target: Path, *, gpus: int | None = None, peer: str | None = None, trainer: str | None = None
) -> Conversion:
    """`trainer` is one of TRL's. Nothing is written unless the whole job can be done."""
    job = _start(source, target, gpus, "TRL" if trainer else peer)
    if job.peer == "Axolotl":
        axolotl.convert(job)
    elif job.peer == "LLaMA-Factory":
        (llamafactory_v1 if "model" in job.old else llamafactory).convert(job)
    elif job.peer == "TRL":
        trl.convert(job, trainer)
    else:
        trl.convert_trainer(job)
    if "data" not in job.entries:
        job.write("data", None, todo="Give the data. The old config does not name it.")
    leftovers.settle(job)
    reasons = [*listed(job.refusals), *_faults(job)]
    if reasons:
        lines = "".join(f"\n  {reason}" for reason in reasons)
        raise InputError(f"{source} cannot be converted, as a config of {job.peer}:{lines}", "Nothing was written.")
    _write(job)
    return job


def _start(source: Path, target: Path, gpus: int | None, peer: str | None) -> Conversion:
    old = read_old(source)
    peer = peer or peer_of(old, source)
    if peer is None and not old.keys().isdisjoint(("model", "data")):
        raise InputError(f"{source} is onward's own config.", "Give it to `onward train`.")
    if peer is None:
        cause = f"{source} has none of the keys of Axolotl, LLaMA-Factory, TRL or Trainer."
        raise InputError(cause, "If it is a training config of one of them, name that with --from.")
    return Conversion(peer, old, source, target, gpus)


def _faults(job: Conversion) -> list[str]:
    """What `onward train` would say of the settings, once the lines that are left open are filled in."""
    values: dict[str, Any] = {"model": "open"} | {key: line.value for key, line in job.lines.items()}
    values |= {key: "open" for key, line in job.lines.items() if line.value is None and line.todo}
    values |= {key: [entry.value for entry in entries] for key, entries in job.entries.items()}
    try:
        load_settings(None, values)
    except InputError as error:
        return str(error).splitlines()
    return []


def _write(job: Conversion) -> None:
    target = job.target
    with atomic_io.writing(target):
        kept = [target] if target.exists() and not (target.is_file() and is_untouched(target)) else []
        kept += [path for path, text in job.files.items() if path.exists() and path.read_bytes() != text.encode()]
        if kept:
            raise InputError(f"{kept[0]} exists, and may hold your work.", "Remove it, or give another --to.")
        target.parent.mkdir(parents=True, exist_ok=True)
        for path, text in (job.files | {target: config_text(job)}).items():
            atomic_io.replace_file(path, text.encode())
