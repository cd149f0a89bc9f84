"""`onward.train`: the train command, from Python."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from onward.checkpoint.model_folder import FINAL
from onward.checkpoint.run_record import read_record
from onward.errors import InputError, Stopped
from onward.logs.writers import read_log_history
from onward.settings.load import load_settings
from onward.settings.values import DataEntry
from onward.train.job import run_job


@dataclass(frozen=True)
class TrainResult:
    status: Literal["complete", "stopped"]
    step: int
    total_steps: int | None
    output_dir: Path
    final_dir: Path | None  # the model, once the run is complete
    loss: float | None  # the last logged
    eval_loss: float | None
    reward: float | None = None  # the last logged, of a task that has one
    eval_reward: float | None = None


def train(config: str | os.PathLike[str] | None = None, /, **settings: Any) -> TrainResult:
    """Train as `onward train` does, from a YAML file, from settings as arguments, or from both; arguments win.

    `data` and `eval_data` may also be a list of rows or a `datasets.Dataset`. A stop is not an error: the result
    says "stopped", and the same call resumes. Bad input raises `InputError`, and other failures `OnwardError`.
    """
    started, rows = time.monotonic(), {}
    for key in ("data", "eval_data"):
        if _holds_rows(settings.get(key)):
            rows[f"<{key}>"], settings[key] = settings[key], f"<{key}>"
    for key in ("model", "tokenizer"):
        if hasattr(settings.get(key), "save_pretrained"):
            raise InputError(
                f"{key} is a loaded object, which a resume could not load again.",
                "Give its Hub name, or call its save_pretrained and give that folder.",
            )
    loaded = load_settings(None if config is None else Path(config), settings)
    if loaded.nproc_per_node * loaded.nnodes > 1:
        raise InputError(
            "onward.train cannot start several ranks.", "Use `onward train`, or run this script under torchrun."
        )
    folder, is_complete = Path(loaded.output_dir), True
    try:
        run_job(loaded, started, rows)
    except Stopped:
        is_complete = False
    record = read_record(folder)
    last = {key: value for entry in read_log_history(folder) for key, value in entry.items()}
    return TrainResult(
        status="complete" if is_complete else "stopped",
        step=record.step if record else 0,
        total_steps=record.total_steps if record else None,
        output_dir=folder,
        final_dir=folder / FINAL if is_complete else None,
        loss=last.get("loss"),
        eval_loss=last.get("eval_loss"),
        reward=last.get("reward"),
        eval_reward=last.get("eval_reward"),
    )


def _holds_rows(data: Any) -> bool:
    """A mapping with `path` and no key that an entry lacks names files, as in YAML. Rows of code often have a path."""
    if isinstance(data, list | tuple):
        if not data or not isinstance(data[0], Mapping):
            return False
        return "path" not in data[0] or not set(data[0]) <= set(DataEntry.model_fields)
    return hasattr(data, "column_names")
