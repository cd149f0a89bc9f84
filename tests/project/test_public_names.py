"""What a release offered stays: public_names.json may grow, and never shrinks."""

import dataclasses
import inspect
import json
from pathlib import Path

import onward
from onward.cli.main import COMMANDS
from onward.cli.main import onward as command_line
from onward.cli.options import SettingsCommand, choices_of
from onward.report.parse.run_log import AuditCase, Curve, Restart, RunLog
from onward.settings.schema import Settings
from onward.settings.values import DataEntry
from support import tiny

PINNED = Path(__file__).with_name("public_names.json")


def python_names():
    yield from (f"Curve.{field.name}" for field in dataclasses.fields(Curve))
    returned = {kind.__name__: kind for kind in (RunLog, Restart, AuditCase)}
    for name, value in ({name: getattr(onward, name) for name in onward.__all__} | returned).items():
        yield name
        if dataclasses.is_dataclass(value):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
        members = {f"{name}.{key}": member for key, member in vars(value).items() if not key.startswith("_")}
        yield from (
            key for key, member in members.items() if isinstance(member, property) or inspect.isfunction(member)
        )
        called = {} if dataclasses.is_dataclass(value) else {name: value}
        for key, member in (called | {k: m for k, m in members.items() if inspect.isfunction(m)}).items():
            yield from (f"{key}({argument})" for argument in inspect.signature(member).parameters if argument != "self")


def command_line_names():
    for key, field in Settings.model_fields.items():
        yield key
        yield from (f"{key}: {choice}" for choice in choices_of(field))
    yield from (f"data entry {key}" for key in DataEntry.model_fields)
    for name in COMMANDS:
        command = command_line.get_command(None, name)
        takes_settings = isinstance(command, SettingsCommand)
        own = [param for param in command.params if not (takes_settings and param.name in Settings.model_fields)]
        yield from (f"onward {name} {flag}" for param in own for flag in (*param.opts, *param.secondary_opts))


def fields(prefix, document, depth=3):
    if isinstance(document, list) and document:
        yield from fields(prefix, document[0], depth)
    elif isinstance(document, dict) and depth:
        for key, value in document.items():
            yield f"{prefix} {key}"
            yield from fields(f"{prefix} {key}", value, depth - 1)


def json_names(cli, job, run):
    flags = tiny.flags(**job, eval_fraction=0.1, output_dir=run)
    assert cli("train", *flags).returncode == 0
    for name, arguments in {"data": flags, "plan": flags, "status": [run], "verify": [run], "report": [run]}.items():
        yield from fields(f"{name} --json", json.loads(cli(name, *arguments, "--json").stdout), 1 + (name != "data"))
    yield from fields("run.json", tiny.record(run), 1)
    yield from fields("run.json starts", tiny.record(run)["starts"], 1)


def test_the_public_names_are_those_that_are_pinned(cli, job, tmp_path):
    present = {*python_names(), *command_line_names(), *json_names(cli, job, tmp_path / "run")}
    pinned = set(json.loads(PINNED.read_text()))
    assert pinned - present == set(), "a release offered these, so they have to stay"
    (tmp_path / PINNED.name).write_text(json.dumps(sorted(present), indent=1) + "\n")
    assert present - pinned == set(), f"if these are to be promised for good, pin them: {tmp_path / PINNED.name}"
