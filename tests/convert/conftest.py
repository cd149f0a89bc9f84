import json
from pathlib import Path

import pytest
import yaml

from onward.settings.load import load_settings


@pytest.fixture
def attempt(cli, tmp_path, monkeypatch):
    """Runs the command on a config, given as its keys or as its text, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(old, *flags, name="old.yaml"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        write = json.dumps if name.endswith(".json") else yaml.safe_dump
        Path(name).write_text(old if isinstance(old, str) else write(old))
        return cli("convert", name, "--to", "new.yaml", *flags)

    return run


@pytest.fixture
def converted(attempt):
    """The settings that `onward train` reads from the result. Keywords fill in the lines that are left open."""

    def convert(old, *flags, name="old.yaml", **filled):
        result = attempt(old, *flags, name=name)
        assert result.returncode == 0, result.stderr
        return load_settings("new.yaml", filled)

    return convert


@pytest.fixture
def refusal(attempt):
    def refuse(old, *flags, **options):
        result = attempt(old, *flags, **options)
        assert result.returncode == 2 and not Path("new.yaml").exists()
        return result.stderr

    return refuse
