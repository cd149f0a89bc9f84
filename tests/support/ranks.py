"""Real ranks over gloo on loopback, forked from a server that has done the imports, which take seconds."""

import faulthandler
import os
import socket
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

from torch.distributed import TCPStore

from onward.launcher.endpoint import Endpoint, loopback_variables
from support.processes import SERVER

_PATIENCE_SECONDS = 300


@dataclass(frozen=True)
class Ended:
    codes: list[int]
    outputs: list[str]

    @property
    def output(self):
        return "".join(self.outputs)

    def expect(self, code):
        assert self.codes == [code] * len(self.codes), f"{self.codes}\n{self.output}"
        return self


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def torchrun_variables(rank, size, port):
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }


def on_ranks(size, work, *arguments, variables=torchrun_variables, **options):
    """Calls `work` in `size` new processes. It has to be importable, so it lives in scenarios.py."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    # As under torchrun, the store is served from outside the ranks.
    store = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    shared = {**os.environ, "TORCHELASTIC_USE_AGENT_STORE": "True", **loopback_variables(Endpoint("127.0.0.1", port))}
    with tempfile.TemporaryDirectory() as scratch:
        logs = [Path(scratch, str(rank)) for rank in range(size)]
        processes = [
            SERVER.Process(
                target=_rank, args=(shared | variables(rank, size, store.port), log, work, arguments, options)
            )
            for rank, log in enumerate(logs)
        ]
        deadline = time.monotonic() + _PATIENCE_SECONDS
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(max(0, deadline - time.monotonic()))
            return Ended([process.exitcode for process in processes], [log.read_text() for log in logs])
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()


def _rank(variables, log, work, arguments, options):
    os.environ.clear()
    os.environ.update(variables)
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    faulthandler.dump_traceback_later(_PATIENCE_SECONDS - 5, exit=True)  # shows where a hang is
    try:
        work(*arguments, **options)
    except Exception:
        traceback.print_exc()
        sys.exit(1)
