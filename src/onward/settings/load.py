"""From a YAML file and flags to checked settings."""

import difflib
import re
import reprlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from onward.errors import InputError
from onward.logs.trackers import TRACKERS
from onward.settings.compatibility import check_compatible
from onward.settings.foreign import FOREIGN_KEYS
from onward.settings.schema import ALTERNATIVES, RecordSettings, ResultSettings, Settings
from onward.settings.values import DataEntry

MAX_CONFIG_BYTES = 2**20
MAX_CONFIG_VALUES = 100_000

Schema = TypeVar("Schema", bound=RecordSettings)


def load_settings(config: str | Path | None = None, overrides: Mapping[str, Any] | None = None) -> Settings:
    """Overrides win over the file, and one of them replaces the file's alternative to it."""
    values = _read_config(Path(config)) if config else {}
    overrides = overrides or {}
    for alternatives in ALTERNATIVES:
        if any(key in overrides for key in alternatives):
            values = {key: value for key, value in values.items() if key not in alternatives}
    settings = _validate(Settings, {**values, **overrides}, {key: config for key in values if key not in overrides})
    _check_names("allow_changes", settings.allow_changes, ResultSettings.model_fields)
    check_compatible(settings)
    return settings


def load_record_settings(values: Mapping[str, Any]) -> RecordSettings:
    """Those of `values` that one's own loop shares with `onward train`."""
    return _validate(RecordSettings, {key: values.get(key) for key in RecordSettings.model_fields}, {})


def _validate(schema: type[Schema], values: Mapping[str, Any], origins: Mapping[Any, str | Path | None]) -> Schema:
    try:
        # An empty key stands for its default, as in Axolotl's files.
        settings = schema.model_validate({key: value for key, value in values.items() if value is not None})
    except ValidationError as error:
        # A missing key comes last: it may only stand under another trainer's name.
        found = sorted(error.errors(), key=lambda problem: problem["type"] == "missing")
        problems = (_explain(problem, origins.get(problem["loc"][0])) for problem in found)
        raise InputError("\n".join(dict.fromkeys(problems))) from None
    _check_names("report_to", settings.report_to, (*TRACKERS, "none"))
    return settings


def advice_for_unknown(key: str) -> str:
    return FOREIGN_KEYS.get(key) or _nearest(key, Settings.model_fields) or "`onward train --help` lists the settings."


def _nearest(name: str, known: Iterable[str]) -> str:
    matches = difflib.get_close_matches(name.lower().replace("-", "_"), list(known), n=1)
    return f"Did you mean {matches[0]}?" if matches else ""


def _check_names(key: str, names: Iterable[str], known: Iterable[str]) -> None:
    for name in names:
        if name not in known:
            raise InputError(f"{key} does not take {name!r}.", _nearest(name, known) or f"Use: {', '.join(known)}.")


def _explain(problem: ErrorDetails, config: str | Path | None) -> str:
    key = ".".join(str(part) for part in problem["loc"])
    place = f"{config}: " if config else ""
    if problem["type"] == "missing":
        return f"{key} is required." + ("" if "." in key else f" Give --{key}, or set it in a config file or the call.")
    if problem["type"] in ("extra_forbidden", "invalid_key"):
        if len(problem["loc"]) == 1:
            return f"{place}{key} is not a setting. {advice_for_unknown(key)}"
        keys = ", ".join(DataEntry.model_fields)
        return f"{place}{key} is not a setting. A row's shape is recognised by itself, and an entry takes: {keys}."
    advice = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"{place}{key} cannot be {reprlib.repr(problem['input'])}: {advice}."


class _AsTyped(yaml.SafeLoader):
    """Leaves values as text, like a flag's. YAML would make 8 of `010`, 202401 of `2024_01` and false of `no`."""


def _as_typed(loader: _AsTyped, node: yaml.ScalarNode) -> str | int:
    text = str(node.value)
    return int(text) if re.fullmatch("0|-?[1-9][0-9]{0,30}", text) else text


for _kind in ("bool", "int", "float", "timestamp"):
    _AsTyped.add_constructor(f"tag:yaml.org,2002:{_kind}", _as_typed)


def _read_config(path: Path) -> dict[str, Any]:
    remedy = "A config is a flat YAML file with one `key: value` a line."
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
        if len(content) > MAX_CONFIG_BYTES:
            raise InputError(f"{path} is over the limit of 1 MiB for a config.", "Is it the data? Give that as --data.")
        _check_structure(yaml.compose(content, yaml.SafeLoader), path)
        values = yaml.load(content, _AsTyped)
        if isinstance(values, dict) and "chat_template_kwargs" in values:  # only the template knows their types
            values["chat_template_kwargs"] = yaml.safe_load(content)["chat_template_kwargs"]
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}.", "Check the path.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}", remedy) from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply.", remedy) from None
    if not isinstance(values, dict | None):
        raise InputError(f"{path} holds no keys.", remedy)
    return values or {}


def _check_structure(root: yaml.Node | None, path: Path) -> None:
    """YAML lets a repeated key win in silence, and lets aliases blow a small file up."""
    waiting = [root]
    for _ in range(MAX_CONFIG_VALUES):
        if not waiting:
            return
        node = waiting.pop()
        if isinstance(node, yaml.SequenceNode):
            waiting += node.value
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                if isinstance(key, yaml.ScalarNode):
                    if key.value in seen:
                        raise InputError(
                            f"{path}, line {key.start_mark.line + 1}: {key.value} is set twice.", "Keep one."
                        )
                    seen.add(key.value)
                waiting += (key, value)
    raise InputError(f"{path} expands to over {MAX_CONFIG_VALUES:,} values.", "Write it without nested aliases.")
