"""The child processes of a comparison. They are real, but a fake takes the place of the module that imports torch."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from onward.compare.process import call_in_child
from onward.errors import OnwardError, TemporaryError

FAKE_WORKER = """
import os, sys, time, types
def outage():
    from onward.errors import TemporaryError
    raise TemporaryError("The Hub is down.", "Try again.")
def train():
    from onward import signals
    print(os.getpid(), flush=True)
    while True:
        signals.leave_if_stopped()
        time.sleep(0.01)
sys.modules["onward.compare.worker"] = types.SimpleNamespace(
    outage=outage, train=train, add=lambda a, b: a + b, bug=lambda: 1 / 0, killed=lambda: os.kill(os.getpid(), 9)
)
"""
PARENT = """
from onward import signals
from onward.compare.process import call_in_child
with signals.catching():
    call_in_child("train")
"""


@pytest.fixture(autouse=True)
def fake_worker(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(FAKE_WORKER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


@pytest.fixture
def parent():
    command = [sys.executable, "-c", PARENT]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        yield process
        process.kill()


def test_a_file_of_the_user_does_not_replace_a_module_of_python(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/pickle.py").write_text("raise SystemExit(9)")
    monkeypatch.chdir(tmp_path / "project")
    assert call_in_child("add", a=1, b=2) == 3


@pytest.mark.parametrize(
    ("function", "kind", "words"),
    [
        ("outage", TemporaryError, "Hub is down"),
        ("bug", OnwardError, "ZeroDivision"),
        ("killed", OnwardError, "killed"),
    ],
)
def test_a_failure_keeps_its_exit_code_and_cause(function, kind, words):
    with pytest.raises(OnwardError, match=words) as failure:
        call_in_child(function)
    assert failure.value.exit_code == kind.exit_code


@pytest.mark.parametrize(("send", "number"), [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGUSR1)])
def test_a_stop_signal_reaches_the_child_and_exits_75(parent, send, number):
    parent.stderr.readline()
    send(parent.pid, number)
    (message,) = parent.stderr.read().splitlines()
    assert parent.wait(60) == 75 and message.startswith("SIG")


def test_the_child_dies_with_its_parent(parent):
    child = psutil.Process(int(parent.stderr.readline()))
    assert child.ppid() == parent.pid
    parent.kill()
    parent.communicate(timeout=60)  # the pipe stays open for as long as the child lives
