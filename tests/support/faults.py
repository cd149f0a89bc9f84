"""A fault at the nth file operation after step 3. As a script, faults.py FOLDER NTH OPTIONS, the fault is a SIGKILL."""

import itertools
import json
import os
import signal
import sys
from pathlib import Path

from onward.engine.checkpointer import Checkpointer
from support import loop


def failing(replace, nth, fault):
    """An `after_pass` that arms the fault for the next save. `replace` is `setattr`, or one that can be undone."""
    calls, saving = itertools.count(1), []

    def guard(owner, name):
        original = getattr(owner, name)

        def guarded(*arguments, **options):
            if saving and next(calls) == nth:
                fault()
            return original(*arguments, **options)

        replace(owner, name, guarded)

    def save(*arguments, original=Checkpointer.save, **options):
        saving.append(True)
        try:
            return original(*arguments, **options)
        finally:
            saving.clear()

    def arm(run, micro, number):
        if micro.step == 3 and micro.last:
            for name in ("mkdir", "fsync", "replace", "unlink", "rmdir"):
                guard(os, name)
            guard(Path, "open")
            replace(Checkpointer, "save", save)

    return arm


if __name__ == "__main__":
    kill = failing(setattr, int(sys.argv[2]), lambda: os.kill(os.getpid(), signal.SIGKILL))
    loop.train(sys.argv[1], after_pass=kill, **json.loads(sys.argv[3]))
