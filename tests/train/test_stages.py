"""What shows while a job starts."""

import contextlib
import os
import subprocess
import sys
import threading

import pytest

from onward import console, stages
from onward.train.progress import ProgressDisplay
from support import tiny


class Screen:
    """Collects what is written to stderr, through a terminal or a pipe."""

    def __init__(self, reader):
        self.text, self._changed, self._reader = "", threading.Condition(), reader

    def collect(self):
        with open(self._reader, "rb", buffering=0) as file, contextlib.suppress(OSError):
            while piece := file.read(2**16):
                with self._changed:
                    self.text += piece.decode(errors="replace")
                    self._changed.notify_all()

    def wait_for(self, text):
        with self._changed:
            assert self._changed.wait_for(lambda: text in self.text, 60), self.text


@contextlib.contextmanager
def watched(monkeypatch, connect):
    reader, writer = connect()
    screen = Screen(reader)
    thread = threading.Thread(target=screen.collect)
    thread.start()
    with open(writer, "w", encoding="utf-8") as stderr, monkeypatch.context() as patch:
        patch.setenv("TERM", "xterm")
        patch.setenv("COLUMNS", "80")
        patch.setattr(sys, "stderr", stderr)
        yield screen
    thread.join()


def test_a_log_gets_plain_lines_of_the_innermost_slow_stage(monkeypatch):
    monkeypatch.setattr(stages, "_FIRST_PAUSE_SECONDS", 0.1)
    with watched(monkeypatch, os.pipe) as screen, stages.stage("Reading"), stages.stage("Tokenizing a\x1b[2J") as inner:
        screen.wait_for("Tokenizing a\\x1b[2J...")
        inner.progress = "5 tokens so far"
        screen.wait_for("5 tokens so far\n")
    # On a busy machine the outer stage may be slow too, before the inner one or after it.
    while_inner = screen.text[screen.text.index("Tokenizing") : screen.text.rindex("so far")].splitlines()
    assert all(line.startswith("Tokenizing") and line.isprintable() for line in while_inner), screen.text


def test_a_quick_stage_and_another_rank_leave_no_line(monkeypatch, capsys):
    monkeypatch.setattr(stages, "_TICK_SECONDS", 600)
    with stages.stage("Quick"):
        pass
    monkeypatch.setenv("RANK", "1")
    with stages.stage("Importing", at_once=True):
        pass
    assert capsys.readouterr().err == ""


def test_a_terminal_gets_a_line_that_gives_way_to_messages_and_errors(monkeypatch):
    message = "Saved " + "/a/long/path" * 10
    with watched(monkeypatch, os.openpty) as screen:
        stderr = sys.stderr
        with pytest.raises(ZeroDivisionError), stages.stage("Reading [red]") as outer:
            console.note(message)
            with stages.stage("Fetching", has_own_bars=True):
                assert sys.stderr is stderr
            outer.progress = "half"
            screen.wait_for("half")
            _ = 1 / 0
        assert sys.stderr is stderr
    assert "Reading [red]..." in screen.text and "Fetching" not in screen.text
    assert f"\x1b[2K{message}\r\n" in screen.text
    assert screen.text.count("\n") - screen.text.count("\x1b[1A") == 1  # only the message's line stays
    assert screen.text.endswith("\x1b[2K") and screen.text.rfind("\x1b[?25h") > screen.text.rfind("\x1b[?25l")


def test_under_the_progress_bar_a_stage_shows_within_it(monkeypatch):
    with watched(monkeypatch, os.openpty) as screen:
        display = ProgressDisplay(2)
        display.begin([])
        with stages.stage("Compiling [/x]"):
            screen.wait_for("Compiling [/x]...")
        display.close(None)
    assert all("step 0/2" in line for line in screen.text.split("\r") if "Compiling" in line)


@pytest.mark.parametrize("command", ["train", "plan", "data"])
def test_a_command_speaks_before_it_imports_torch(job, tmp_path, command):
    (tmp_path / "torch.py").write_text("import os; os._exit(9)")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    words = [sys.executable, "-m", "onward", command, *map(str, tiny.flags(**job, output_dir=tmp_path / "run"))]
    ended = subprocess.run(words, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": path})
    assert (ended.returncode, ended.stdout, ended.stderr) == (9, "", "Importing PyTorch and transformers...\n")
