"""The progress display on a terminal."""

import os
import sys

from onward import console
from onward.logs.entry import LogEntry
from onward.train.progress import ProgressDisplay


def test_messages_stay_whole_and_the_bar_gives_way_to_a_last_line(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    screen, terminal = os.openpty()
    message = "Saved " + "/a/long/path" * 10
    with open(terminal, "w", encoding="utf-8") as stderr, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stderr)
        display = ProgressDisplay(2)
        display.begin([])
        for step in (1, 2):
            display.observe(LogEntry({"step": step, "loss": 1 / step, "total_tokens": 50 * step}, step, step))
        console.note(message)
        display.close(None)
    shown = b""
    while b"\x1b[?25h" not in shown:  # the cursor comes back
        shown += os.read(screen, 2**16)
    os.close(screen)
    assert b"loss 1.0000  50 tokens/s  1.0s left" in shown
    assert b"step 2/2  loss 0.5000  50 tokens/s  0.0s left\r\n" in shown
    assert f"{message}\r\n".encode() in shown
