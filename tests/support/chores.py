"""Work for the launcher's ranks that needs no model, and so no import of transformers."""

import os
import signal
import time

from onward import signals
from onward.errors import InputError, TemporaryError


def refuse(settings):
    if os.environ["RANK"] == "1":
        raise InputError("No good.", "Mend it.")
    time.sleep(600)


def die_or_hang(settings):
    """Rank 0 is as deaf as one that waits in a GPU collective."""
    if os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600)


def meet_an_outage(settings):
    if os.environ["RANK"] == "1":
        raise TemporaryError("The Hub is down.", "Try again.")
    time.sleep(600)


def crash_and_break_the_connection(settings):
    """The other rank may well report its lost connection first."""
    if os.environ["RANK"] == "1":
        time.sleep(0.3)
        raise ZeroDivisionError
    raise RuntimeError("Connection closed by peer")


def lose_a_machine(node, settings):
    if os.environ["RANK"] == str(node):
        os.kill(os.getppid(), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600)


def hang_up_the_launcher(settings):
    if os.environ["RANK"] == "0":
        os.kill(os.getppid(), signal.SIGHUP)
    while not signals.received():
        time.sleep(0.01)
    signals.leave_if_stopped()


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
