"""The folder of an onward run, which may be live and may have no entries yet."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from onward.errors import InputError
from onward.logs.assemble import runs_from
from onward.logs.columns import Rows
from onward.logs.formats.json_logs import count_in, history_rows, parse_document
from onward.logs.formats.tables import find_table
from onward.logs.record import Curve, Restart, RunLog
from onward.logs.source import Source
from onward.logs.writers import FORMAT_VERSION, TRAINER_STATE, TRAINING_LOG

FORMAT = "onward"
_IN_SECONDS = ("walltime", "gputime")
_ENVIRONMENT_DETAILS = ("ranks", "device", "processor")


def is_run_folder(folder: Path) -> bool:
    """Other tools write a run.json too."""
    path = folder / "run.json"
    return path.is_file() and bool(
        re.match(r'\s*\{(?=.*"format_version")(?=.*"status")', Source(path, "").start, re.DOTALL)
    )


def read(folder: Path, name: str) -> RunLog:
    record = _mapping(parse_document(Source(folder / "run.json", name))[0])
    if (count_in(record, "format_version") or 0) > FORMAT_VERSION:
        raise InputError(
            f"{folder} was written by a newer onward (format {record['format_version']}).", "Upgrade onward."
        )
    state, table = Source(folder / TRAINER_STATE, name), Source(folder / TRAINING_LOG, name)
    entries = _entries(state)
    curves = {**_times(table), **entries.curves}
    settings = _mapping(record.get("settings"))
    starts = [_mapping(start) for start in _list(record.get("starts"))]
    environment = _mapping(starts[-1].get("environment")) if starts else {}
    return replace(
        entries,
        name=str(settings.get("run_name") or name),
        curves=curves,
        step_unit="step",
        # While the run is live, the log is ahead of run.json.
        step=max(count_in(record, "step") or 0, entries.step or 0),
        total_steps=count_in(record, "total_steps"),
        status=str(record.get("status")),
        restarts=tuple(map(_restart, starts, starts[1:])),
        details={**settings, **{key: environment[key] for key in _ENVIRONMENT_DETAILS if key in environment}},
        warnings=(*state.warnings, *table.warnings),
    )


def _entries(state: Source) -> RunLog:
    history = _list(_mapping(parse_document(state)[0]).get("log_history")) if state.path.exists() else []
    return runs_from(history_rows(state, history), FORMAT)[0]


def _times(source: Source) -> Mapping[str, Curve]:
    table = find_table(source, lambda header: "training_steps" in header) if source.path.exists() else None
    if table is None:
        return {}
    rows = Rows(source)
    names = tuple(f"{name} (s)" if name in _IN_SECONDS else name for name in table.header)
    for line, cells in table.rows():
        rows.add(line, names, cells)
    return runs_from(rows, FORMAT)[0].curves


def _restart(before: Mapping[str, Any], start: Mapping[str, Any]) -> Restart:
    resumed = count_in(start, "from_step") or 0
    changes = {key: _mapping(change) for key, change in _mapping(start.get("changes")).items()}
    settings = [f"{key} from {change.get('old')} to {change.get('new')}" for key, change in changes.items()]
    described = "; ".join([*settings, *map(str, _list(start.get("weaker_because")))])
    exact = start.get("promise") == "exact" and not described
    return Restart(resumed + 1, count_in(before, "to_step") or resumed, exact, described)


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
