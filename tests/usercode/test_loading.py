import functools
import sys

import pytest

from onward import usercode
from onward.errors import InputError, TemporaryError
from onward.usercode import Reference, UserCodeError

SOURCE = """\
import dataclasses, functools, json, os
import {helpers}

SCALE = 2
TABLE = {{"a": 1}}
TABLE["b"] = 5
CALLS = []
SWITCH = os.environ.get("SOME_SWITCH")


@functools.cache
def inner(text):
    return json.loads(text)


@dataclasses.dataclass
class Shift:
    by: int = 3

    def __call__(self, value):
        return value + self.by


def score(text):
    CALLS.append(SWITCH)
    return Shift()(inner(text) * SCALE * TABLE["b"]) + {helpers}.extra()


def unrelated():
    return "first"
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "my_helpers.py").write_text("def extra():\n    return 100\n")
    (tmp_path / "mine.py").write_text(SOURCE.format(helpers="my_helpers"))
    yield tmp_path / "mine.py"
    sys.modules.pop("my_helpers", None)


def load(value, **options):
    usercode.forget_loaded()
    return usercode.load(Reference.of(value), "loss_fn", **options)


def test_a_file_a_module_a_class_and_an_object_all_load(file, monkeypatch):
    monkeypatch.chdir(file.parent)
    assert load("my_helpers:extra")() == 100
    assert load("mine.py:score")("1") == 113
    assert load("mine.py:Shift")(1) == 4
    assert (load(functools.partial(pow, 2)).name, load(functools.partial(pow, 2))(3)) == ("pow", 8)


@pytest.mark.parametrize(
    ("name", "old", "new", "counts"),
    [
        ("mine.py", "* SCALE", "/ SCALE", True),
        ("mine.py", "SCALE = 2", "SCALE = 3", True),
        ("mine.py", '["b"] = 5', '["b"] = 6', True),
        ("mine.py", "json.loads", "float", True),
        ("mine.py", "by: int = 3", "by: int = 4", True),
        ("mine.py", "value + self", "value - self", True),
        ("my_helpers.py", "100", "1000", True),
        ("mine.py", '"first"', '"second"', False),
        ("mine.py", "SCALE = 2", "# A comment.\nSCALE = 2", False),
        ("mine.py", "\n", "\r\n", False),
    ],
)
def test_the_fingerprint_follows_what_the_function_uses(file, name, old, new, counts):
    before, edited = load(f"{file}:score").fingerprint, file.with_name(name)
    edited.write_bytes(edited.read_text().replace(old, new).encode())
    assert (load(f"{file}:score").fingerprint != before) == counts


def test_the_fingerprint_ignores_the_place_the_machine_and_state(file, monkeypatch):
    first = load(f"{file}:score")
    before = first.fingerprint
    first("1")
    assert load(first.target).fingerprint == before
    monkeypatch.setenv("SOME_SWITCH", "1")
    assert load(f"{file.rename(file.with_name('moved.py'))}:score").fingerprint == before


def test_the_values_that_an_object_was_made_with_count():
    class Scaled:
        def __init__(self, scale):
            self.scale, self.calls = scale, 0

        def __call__(self):
            self.calls += 1

    for make in (lambda scale: lambda: scale, lambda scale: functools.partial(pow, scale), Scaled):
        assert load(make(2)).fingerprint == load(make(2)).fingerprint != load(make(3)).fingerprint
    used = Scaled(2)
    used()
    assert load(used).fingerprint == load(Scaled(2)).fingerprint


def test_an_exception_names_the_users_lines_and_not_the_librarys(file):
    with pytest.raises(UserCodeError) as caught:
        load(f"{file}:score", decides_result=True)("not JSON")
    first, *places = caught.value.cause.splitlines()
    assert first.startswith("loss_fn: score failed: JSONDecodeError")
    assert [place.split(":")[0] for place in places] == [f"  at {file}, line 13", f"  called from {file}, line 26"]
    assert "--allow-changes loss_fn" in caught.value.remedy


def test_an_exit_is_a_failure_and_a_temporary_error_stays_one():
    def outage():
        raise TemporaryError("The judge does not answer.")

    with pytest.raises(UserCodeError, match="SystemExit"):
        load(lambda: sys.exit(0))()
    with pytest.raises(TemporaryError, match=r"test_loading\.py, line"):
        load(outage)()


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        ("x = 1\ndef f(:\n", "mine.py:f", r"SyntaxError.*\n  at .*mine.py, line 2"),
        ("x = 1\nimport not_installed\n", "mine.py:f", r"not_installed.*\n  at .*mine.py, line 2"),
        ("def g(): pass\n", "mine.py:f", "has no f.\nIt defines: g"),
        ("class F:\n    def __init__(self, x): pass\n", "mine.py:F", "without arguments"),
        ("", "missing.py:f", "cannot read .*missing.py"),
        ("", "no_such.module:f", "No module named"),
        ("", "<f>", "from Python give the object"),
    ],
)
def test_code_that_cannot_be_loaded_is_bad_input(file, monkeypatch, source, name, message):
    monkeypatch.chdir(file.parent)
    file.write_text(source)
    with pytest.raises(InputError, match=message):
        load(name)
