"""From a YAML file and flags to checked settings."""

import difflib
import json
import re
import reprlib
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError, RoundTripConstructor, SafeConstructor
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from onward.errors import InputError, raise_all
from onward.logs.trackers import TRACKERS
from onward.settings.compatibility import incompatibilities
from onward.settings.foreign import FOREIGN_KEYS, peer_of
from onward.settings.schema import ALTERNATIVES, RecordSettings, ResultSettings, Settings, keys_tagged
from onward.settings.values import DataEntry

MAX_CONFIG_BYTES = 2**20
MAX_CONFIG_VALUES = 100_000
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

_Validated = TypeVar("_Validated", bound=BaseModel)


def load_settings(config: str | Path | None = None, overrides: Mapping[str, Any] | None = None) -> Settings:
    """Overrides win over the file, and one of them replaces the file's alternative to it."""
    values = _own_config(Path(config).expanduser()) if config else {}
    overrides = overrides or {}
    for alternatives in ALTERNATIVES:
        if any(key in overrides for key in alternatives):
            values = {key: value for key, value in values.items() if key not in alternatives}
    origins = {key: config for key in values if key not in overrides}
    values = {**values, **overrides}
    try:
        settings = validated(Settings, values, origins)
    except InputError as error:
        raise_all([error, *_faults_beside(values)])
        raise
    raise_all(list(_faults(settings)))
    return settings


def _own_config(path: Path) -> dict[str, Any]:
    values = read_config(path, _parse)
    if peer := peer_of(values, path):
        paths = shlex.join([str(path), "--to", f"{path.stem}-onward.yaml"])
        raise InputError(f"{path} is a config of {peer}.", f"Write it as onward's with: onward convert {paths}")
    return values


def _faults(settings: Settings) -> Iterator[InputError]:
    """Those that a value does not show by itself."""
    yield from _unknown_names("report_to", settings.report_to, (*TRACKERS, "none"))
    changeable = (*ResultSettings.model_fields, *keys_tagged("code"))
    yield from _unknown_names("allow_changes", settings.allow_changes, changeable)
    yield from incompatibilities(settings)


def _faults_beside(values: Mapping[str, Any]) -> list[InputError]:
    """Those of the good keys, so that one launch shows all. A fault that names a bad key may only follow from it."""
    bad = set()
    try:
        Settings.model_validate(_given(values))
    except ValidationError as error:
        bad = {problem["loc"][0] for problem in error.errors()}
    good = {key: value for key, value in _given(values).items() if key not in bad}
    faults = _faults(Settings.model_validate({"model": "any", "data": "any"} | good))
    return [fault for fault in faults if bad.isdisjoint(re.findall(r"\w+", fault.cause))]


def load_record_settings(values: Mapping[str, Any]) -> RecordSettings:
    """Those of `values` that `onward.Run` shares with `onward train`."""
    settings = validated(RecordSettings, {key: values.get(key) for key in RecordSettings.model_fields})
    raise_all(list(_unknown_names("report_to", settings.report_to, (*TRACKERS, "none"))))
    return settings


def validated(
    schema: type[_Validated], values: Mapping[str, Any], origins: Mapping[Any, str | Path | None] | None = None
) -> _Validated:
    """Checks each value by itself. `origins` has the file that a key was read from."""
    try:
        return schema.model_validate(_given(values))
    except ValidationError as error:
        # A missing key comes last: it may only stand under another trainer's name.
        found = sorted(error.errors(), key=lambda problem: problem["type"] == "missing")
        problems = (_explain(problem, (origins or {}).get(problem["loc"][0])) for problem in found)
        raise InputError("\n".join(dict.fromkeys(problems))) from None


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    """An empty key stands for its default, as in Axolotl's files."""
    return {key: value for key, value in values.items() if value is not None}


def advice_for_unknown(key: str) -> str:
    return FOREIGN_KEYS.get(key) or _nearest(key, Settings.model_fields) or "`onward train --help` lists the settings."


def _nearest(name: str, known: Iterable[str]) -> str:
    matches = difflib.get_close_matches(name.lower().replace("-", "_"), list(known), n=1)
    return f"Did you mean {matches[0]}?" if matches else ""


def _unknown_names(key: str, names: Iterable[str], known: Iterable[str]) -> Iterator[InputError]:
    for name in names:
        if name not in known:
            yield InputError(f"{key} does not take {name!r}.", _nearest(name, known) or f"Use: {', '.join(known)}.")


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


def _parse(content: bytes, path: Path) -> Any:
    check_size(content, path)
    values = _parser(_text_or_integer).load(content)
    # The schema gives every other value its type, but only the template knows the types of its arguments.
    if isinstance(values, dict) and "chat_template_kwargs" in values:
        values["chat_template_kwargs"] = _parser(_template_argument).load(content)["chat_template_kwargs"]
    return values


def read_config(path: Path, parse: Callable[[bytes, Path], Any]) -> dict[str, Any]:
    remedy = "A config is a flat YAML file with one `key: value` a line."
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
        if len(content) > MAX_CONFIG_BYTES:
            raise InputError(f"{path} is over the limit of 1 MiB for a config.", "Is it the data? Give that as --data.")
        values = parse(content, path)
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}.", "Check the path.") from None
    except DuplicateKeyError as error:
        key = error.problem.split('"')[1] if '"' in error.problem else "<<"
        raise InputError(f"{path}, line {error.problem_mark.line + 1}: {key} is set twice.", "Keep one.") from None
    except (YAMLError, ValueError, AssertionError) as error:  # the last is for an unknown `%YAML` version
        kind = "JSON" if isinstance(error, json.JSONDecodeError) else "YAML"
        raise InputError(f"{path} is not valid {kind}: {' '.join(str(error).split())}", remedy) from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply.", remedy) from None
    if not isinstance(values, dict | None):
        raise InputError(f"{path} holds no keys.", remedy)
    return dict(values or {})


def check_size(content: bytes, path: Path) -> None:
    """Aliases of aliases can make a small file expand without limit."""
    waiting: list[Node | None] = [YAML().compose(content)]
    for _ in range(MAX_CONFIG_VALUES):
        if not waiting:
            return
        node = waiting.pop()
        if isinstance(node, SequenceNode):
            waiting += node.value
        elif isinstance(node, MappingNode):
            waiting += chain.from_iterable(node.value)
    raise InputError(f"{path} expands to over {MAX_CONFIG_VALUES:,} values.", "Write it without nested aliases.")
