"""Work for the launcher's ranks that needs no model, and so no import of transformers."""

import os
import signal
import time

from onward import signals
from onward.errors import InputError


def refuse(settings):
    if os.environ["RANK"] == "1":
        raise InputError("No good.", "Mend it.")
    time.sleep(600)


def die_or_hang(settings):
    """Rank 0 is as deaf as one that waits in a GPU collective."""
    if os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600)


def press_ctrl_c(folder, settings):
    """A terminal sends it to the rank and to the launcher, which passes it on."""
    (folder / os.environ["RANK"]).write_text(os.environ["OMP_NUM_THREADS"])
    if os.environ["RANK"] == "0":
        os.kill(os.getpid(), signal.SIGINT)
        os.kill(os.getppid(), signal.SIGINT)
    while not signals.received():
        time.sleep(0.01)
    time.sleep(1)  # the save
    signals.leave_if_stopped()
