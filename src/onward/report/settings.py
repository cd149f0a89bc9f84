"""Settings in words: those of one run, and those in which several differ."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from onward.report.parse.run_log import RunLog
from onward.report.parse.settings import NAMING_KEYS
from onward.report.wording import shortened

_INPUTS = {"model": "Model", "data": "Data", "eval_data": "Held-out data"}
_LONGEST_VALUE = 200  # a system prompt may fill pages


def inputs_of(settings: Mapping[str, Any]) -> dict[str, str]:
    """The model and the data, by their labels."""
    return {label: _written(settings[key]) for key, label in _INPUTS.items() if key in settings}


def others_of(settings: Mapping[str, Any]) -> dict[str, str]:
    return {key: _written(value) for key, value in settings.items() if key not in _INPUTS}


def shared_settings(runs: Sequence[RunLog]) -> dict[str, Any]:
    """The changed settings that all runs have alike."""
    first, *others = (run.changed_settings for run in runs)
    return {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}


def differing_settings(runs: Sequence[RunLog]) -> list[dict[str, str]]:
    """For each run. A log that holds no settings differs in none."""
    settings = [
        {key: value for key, value in run.details.items() if key not in NAMING_KEYS and value not in (None, [])}
        if run.step_unit != "sample"
        else {}
        for run in runs
    ]
    known = [one for one, run in zip(settings, runs, strict=True) if run.details and run.step_unit != "sample"]
    keys = dict.fromkeys(key for one in known for key in one)
    differing = [key for key in keys if any(one.get(key) != known[0].get(key) for one in known)]
    return [{key: _written(one[key]) for key in differing if key in one} for one in settings]


def _written(value: Any) -> str:
    """Much as a config would have it."""
    items = value if isinstance(value, list | tuple) else [value]
    return ", ".join(shortened(_item(item), _LONGEST_VALUE) for item in items)


def _item(value: Any) -> str:
    if isinstance(value, dict) and "path" in value:  # an entry of `data`
        options = [f"{key} {option}" for key, option in value.items() if key != "path" and option is not None]
        return f"{value['path']} ({', '.join(options)})" if options else str(value["path"])
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    return value if isinstance(value, str) and value.strip() else json.dumps(value, ensure_ascii=False, default=str)
