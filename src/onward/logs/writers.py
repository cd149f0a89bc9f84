"""The text of a run's two logs. Both are made whole from the entries, so a checkpoint can rebuild them."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onward.logs.entry import LogEntry

FORMAT_VERSION = 2  # of the whole folder; it stands here since reports read it too
TRAINER_STATE = "trainer_state.json"
TRAINING_LOG = "training_log.csv"

_HEADER = "training_steps,training_tokens,training_loss,walltime,gputime,learning_rate"


def training_log(entries: Sequence[LogEntry]) -> bytes:
    rows = [_HEADER]
    for entry in entries:
        if not entry.is_evaluation:
            tokens, loss, learning_rate = map(entry.values.get, ("total_tokens", "loss", "learning_rate"))
            cells = (entry.step, tokens, loss, entry.walltime, entry.gputime, learning_rate)
            rows.append(",".join("" if cell is None else repr(cell) for cell in cells))
    return "".join(f"{row}\n" for row in rows).encode()


def trainer_state(entries: Sequence[LogEntry], summary: Mapping[str, Any]) -> bytes:
    """`summary` may hold only fields of `transformers.TrainerState`, which refuses any other."""
    state = {
        "best_global_step": None,
        "best_metric": None,
        "best_model_checkpoint": None,
        "is_hyper_param_search": False,
        "is_local_process_zero": True,
        "is_world_process_zero": True,
        "log_history": [dict(entry.values) for entry in entries],
        "stateful_callbacks": {},
        "total_flos": 0,
        "trial_name": None,
        "trial_params": None,
        **summary,
    }
    return (json.dumps(state, indent=2, sort_keys=True) + "\n").encode()


def read_log_history(folder: Path) -> list[dict[str, Any]]:
    path = folder / TRAINER_STATE
    return list(json.loads(path.read_bytes())["log_history"]) if path.is_file() else []


def best_entry(entries: Sequence[LogEntry], metric: str, greater_is_better: bool) -> LogEntry | None:
    """The entry with the best value of `metric`, and the earliest of them in a tie."""
    sign = -1 if greater_is_better else 1
    scored = [
        (sign * value, entry.step, entry)
        for entry in entries
        if (value := entry.values.get(metric)) is not None and math.isfinite(value)
    ]
    return min(scored, key=lambda score: score[:2])[2] if scored else None
