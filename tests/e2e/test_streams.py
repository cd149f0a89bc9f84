"""A terminal, a pipe or a log file that fails costs neither the save nor the exit code."""

import json
import os
import signal
import textwrap

import pytest

from support import loop, tiny
from support.processes import run_python

# Each leaves stdout and stderr as Python would have opened them, with buffers.
FAULTS = {
    "full": "broken = os.open('/dev/full', os.O_WRONLY)",
    "no reader": "reader, broken = os.pipe(); os.close(reader)",
    "closed terminal": "master, broken = os.openpty(); os.close(master)",
}
REOPEN = """
os.dup2(broken, 1), os.dup2(broken, 2)
sys.stdout, sys.stderr = open(1, "w", closefd=False), open(2, "w", buffering=1, closefd=False)
"""
CLOSED = "os.close(1), os.close(2); sys.stdout = sys.stderr = sys.__stderr__ = None"
# A forked process skips the interpreter's last flush, so this stands for it. It runs after all other exit handlers.
LAST_FLUSH = """
import atexit, os, signal, sys

@atexit.register
def last_flush():
    try:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
    except OSError:
        os._exit(120)
"""
COMMAND = "from onward.cli.main import main; main()"
EVERY_FAULT = pytest.mark.parametrize("fault", [*FAULTS, "closed"])

pytestmark = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


def script(folder, *parts):
    (folder / "script.py").write_text("\n".join(map(textwrap.dedent, (LAST_FLUSH, *parts))))
    return folder / "script.py"


def breaking(fault):
    return CLOSED if fault == "closed" else FAULTS[fault] + REOPEN


@EVERY_FAULT
def test_train_keeps_its_exit_codes(job, tmp_path, fault):
    arguments = tiny.flags(**job | {"max_steps": 2}, stop_at_step=1, output_dir=tmp_path / "run")
    command = (script(tmp_path, breaking(fault), COMMAND), "train", *arguments)
    assert [run_python(*command).returncode for _ in range(2)] == [75, 0]
    assert run_python(*command, "--batch-size", -1).returncode == 2


@EVERY_FAULT
def test_a_script_that_prints_in_its_loop_saves_and_finishes(tmp_path, fault, ends_the_same):
    chatty = """
        from support import loop

        def after_pass(run, micro, passes):
            print("micro-batch", passes, flush=micro.step == 2)
            if (micro.step, passes) == (3, 1):
                signal.raise_signal(signal.SIGINT)

        loop.train(sys.argv[1], after_pass=after_pass)
    """
    command = (script(tmp_path, breaking(fault), chatty), tmp_path / "run")
    assert [run_python(*command).returncode for _ in range(2)] == [75, 0]
    ends_the_same(tmp_path / "run")


@pytest.mark.parametrize(("fault", "code"), [("no reader", 0), ("closed", 0), ("full", 1)])
def test_results_may_go_unread_but_not_be_lost(uninterrupted, tmp_path, fault, code):
    command = script(tmp_path, breaking(fault), COMMAND)
    assert run_python(command, "status", uninterrupted, "--json").returncode == code


def test_closing_the_terminal_under_the_progress_bar_saves(job, tmp_path):
    """The kernel itself sends the hang-up, and fails every later write."""
    terminal = """
        import fcntl, termios, threading
        master, broken = os.openpty()
        fcntl.ioctl(broken, termios.TIOCSCTTY, 0)

        def close_at_the_bar():
            shown = b""
            while b"step 2/" not in shown:
                shown += os.read(master, 4096)
            os.close(master)

        threading.Thread(target=close_at_the_bar, daemon=True).start()
    """
    arguments = tiny.flags(**job | {"max_steps": 10_000}, logging_steps=1, output_dir=tmp_path / "run")
    ended = run_python(script(tmp_path, terminal, REOPEN, COMMAND), "train", *arguments, variables={"TERM": "xterm"})
    assert ended.returncode == 75 and tiny.checkpoint_names(tmp_path / "run")
    assert "SIGHUP" in json.dumps(tiny.record(tmp_path / "run")["starts"][-1])


@pytest.mark.parametrize("handler", [signal.SIG_IGN, lambda number, frame: None], ids=["nohup", "own handler"])
def test_a_hang_up_that_would_not_kill_does_not_stop(tmp_path, ends_the_same, handler):
    before = signal.signal(signal.SIGHUP, handler)
    try:
        loop.train(tmp_path, after_pass=loop.signal_at(2, 1, signal.SIGHUP))
    finally:
        signal.signal(signal.SIGHUP, before)
    ends_the_same(tmp_path)


def test_a_fast_run_of_ctrl_cs_prints_no_traceback(job, tmp_path):
    """One comes with every call of a Python function, from the first log entry until the process has ended."""
    drumming = """
        from onward.train.progress import ProgressDisplay

        def press(*arguments):
            os.kill(os.getpid(), signal.SIGINT)

        def press_three_times_and_go_on(self, entry):
            try:
                press(), press()
            finally:
                press()
                sys.setprofile(lambda frame, event, argument: press() if event == "call" else None)

        ProgressDisplay.observe = press_three_times_and_go_on
        from onward import signals
        signals._LEAVING_SECONDS = 600
    """
    ended = run_python(script(tmp_path, drumming, COMMAND), "train", *tiny.flags(**job, output_dir=tmp_path / "run"))
    assert ended.returncode == 130 and "Traceback" not in ended.stdout, ended.stdout
