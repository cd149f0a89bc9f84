"""From a YAML file and flags to checked settings."""

import difflib
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError, RoundTripConstructor, SafeConstructor
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from onward.errors import InputError
from onward.logs.trackers import TRACKERS
from onward.settings.compatibility import check_compatible
from onward.settings.foreign import FOREIGN_KEYS
from onward.settings.schema import ALTERNATIVES, RecordSettings, ResultSettings, Settings, keys_tagged
from onward.settings.values import DataEntry

MAX_CONFIG_BYTES = 2**20
MAX_CONFIG_VALUES = 100_000
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

Schema = TypeVar("Schema", bound=RecordSettings)
Group = TypeVar("Group", bound=BaseModel)


def load_settings(config: str | Path | None = None, overrides: Mapping[str, Any] | None = None) -> Settings:
    """Overrides win over the file, and one of them replaces the file's alternative to it."""
    values = _read_config(Path(config).expanduser()) if config else {}
    overrides = overrides or {}
    for alternatives in ALTERNATIVES:
        if any(key in overrides for key in alternatives):
            values = {key: value for key, value in values.items() if key not in alternatives}
    settings = _validate(Settings, {**values, **overrides}, {key: config for key in values if key not in overrides})
    _check_names("allow_changes", settings.allow_changes, (*ResultSettings.model_fields, *keys_tagged("code")))
    check_compatible(settings)
    return settings


def load_record_settings(values: Mapping[str, Any]) -> RecordSettings:
    """Those of `values` that `onward.Run` shares with `onward train`."""
    return _validate(RecordSettings, {key: values.get(key) for key in RecordSettings.model_fields}, {})


def _validate(schema: type[Schema], values: Mapping[str, Any], origins: Mapping[Any, str | Path | None]) -> Schema:
    settings = validated(schema, values, origins)
    _check_names("report_to", settings.report_to, (*TRACKERS, "none"))
    return settings


def validated(
    schema: type[Group], values: Mapping[str, Any], origins: Mapping[Any, str | Path | None] | None = None
) -> Group:
    """Checks each value by itself. `origins` has the file that a key was read from."""
    try:
        # An empty key stands for its default, as in Axolotl's files.
        return schema.model_validate({key: value for key, value in values.items() if value is not None})
    except ValidationError as error:
        # A missing key comes last: it may only stand under another trainer's name.
        found = sorted(error.errors(), key=lambda problem: problem["type"] == "missing")
        problems = (_explain(problem, (origins or {}).get(problem["loc"][0])) for problem in found)
        raise InputError("\n".join(dict.fromkeys(problems))) from None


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
        return (
            f"{place}{key} is not a setting. The dataset format is detected automatically, and an entry takes: {keys}."
        )
    advice = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"{place}{key} cannot be {reprlib.repr(problem['input'])}: {advice}."


def _text_or_integer(constructor: SafeConstructor, node: ScalarNode) -> str | int:
    text = str(node.value)
    return int(text) if re.fullmatch("0|-?[1-9][0-9]{0,30}", text) else text


def _template_argument(constructor: SafeConstructor, node: ScalarNode) -> Any:
    text = str(node.value)
    if text.lower() in _SWITCHES:
        return _SWITCHES[text.lower()]
    if re.fullmatch(r"[-+]?(0|[1-9]\d*)", text):
        return int(text)
    if re.fullmatch(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=e))(e[-+]?\d+)?", text, re.IGNORECASE):
        return float(text)
    return text  # such as a date, or 007


def _parser(read_scalar: Callable[[SafeConstructor, ScalarNode], Any]) -> YAML:
    """YAML's own types would make 8 of `010`, 202401 of `2024_01` and false of `no`, so `read_scalar` decides."""

    class Constructor(RoundTripConstructor):  # unlike the safe one, it also finds repeated keys beside a `<<`
        pass

    for kind in ("bool", "int", "float", "timestamp", "value"):
        Constructor.add_constructor(f"tag:yaml.org,2002:{kind}", read_scalar)
    Constructor.add_constructor("tag:yaml.org,2002:str", lambda self, node: str(self.construct_scalar(node)))
    Constructor.add_constructor(None, SafeConstructor.construct_undefined)
    parser = YAML()
    parser.Constructor, parser.version = Constructor, (1, 1)
    return parser


def _read_config(path: Path) -> dict[str, Any]:
    remedy = "A config is a flat YAML file with one `key: value` a line."
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
        if len(content) > MAX_CONFIG_BYTES:
            raise InputError(f"{path} is over the limit of 1 MiB for a config.", "Is it the data? Give that as --data.")
        _check_size(YAML().compose(content), path)
        values = _parser(_text_or_integer).load(content)
        # The schema gives every other value its type, but only the template knows the types of its arguments.
        if isinstance(values, dict) and "chat_template_kwargs" in values:
            values["chat_template_kwargs"] = _parser(_template_argument).load(content)["chat_template_kwargs"]
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}.", "Check the path.") from None
    except DuplicateKeyError as error:
        key = error.problem.split('"')[1] if '"' in error.problem else "<<"
        raise InputError(f"{path}, line {error.problem_mark.line + 1}: {key} is set twice.", "Keep one.") from None
    except (YAMLError, ValueError, AssertionError) as error:  # the last is for an unknown `%YAML` version
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}", remedy) from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply.", remedy) from None
    if not isinstance(values, dict | None):
        raise InputError(f"{path} holds no keys.", remedy)
    return dict(values or {})


def _check_size(root: Node | None, path: Path) -> None:
    """Aliases of aliases can make a small file expand without limit."""
    waiting = [root]
    for _ in range(MAX_CONFIG_VALUES):
        if not waiting:
            return
        node = waiting.pop()
        if isinstance(node, SequenceNode):
            waiting += node.value
        elif isinstance(node, MappingNode):
            waiting += chain.from_iterable(node.value)
    raise InputError(f"{path} expands to over {MAX_CONFIG_VALUES:,} values.", "Write it without nested aliases.")
