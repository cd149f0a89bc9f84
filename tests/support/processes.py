"""Real processes that start in milliseconds: each is forked from a server that has imported torch already."""

import atexit
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import traceback
from pathlib import Path
from subprocess import CompletedProcess

# A process has one such server and one list, so every test that forks takes it from here.
SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(
    [
        "pytest",
        "torch._dynamo",  # which the first optimizer imports
        "onward.cli.main",
        "onward.engine.run",
        "onward.train.job",
        "onward.launcher.agent",
        "onward.recipe.sharding",
        "peft",
        "bitsandbytes",  # which peft imports for its first adapter, where it is installed
        "transformers.models.auto.tokenization_auto",
        "transformers.models.llama.modeling_llama",
        "transformers.models.mistral.modeling_mistral",
    ]
)


def _main(arguments, variables, directory, output):
    os.setsid()  # so that a test can signal the whole group, as a terminal or a scheduler does
    for descriptor in (1, 2):
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), descriptor)
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(variables)
    multiprocessing.set_start_method("fork", force=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    atexit._clear()
    sys.orig_argv = [sys.executable, *arguments]
    try:
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            runpy.run_module(arguments[1], run_name="__main__")
        else:
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")
    except KeyboardInterrupt:
        traceback.print_exc()
        sys.exit(128 + signal.SIGINT)
    finally:
        atexit._run_exitfuncs()  # which multiprocessing would skip


class Python:
    """As `python ARGUMENTS...`, with the parts of `subprocess.Popen` that tests use. Both streams go to `output`."""

    def __init__(self, *arguments, variables=None):
        self._file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.arguments = [str(argument) for argument in arguments]
        start = (self.arguments, {**os.environ, **(variables or {})}, os.getcwd(), self._file.name)
        self._process = SERVER.Process(target=_main, args=start)
        self._process.start()
        self.pid = self._process.pid

    @property
    def output(self):
        return Path(self._file.name).read_text()

    def poll(self):
        return self._process.exitcode

    def communicate(self):
        return self.finish().stdout, ""

    def finish(self, seconds=300):
        self._process.join(seconds)
        if self.poll() is None:
            self._process.kill()
            raise AssertionError(f"the process did not end: {self.output}")
        return CompletedProcess(self.arguments, self.poll(), self.output, self.output)


def run_python(*arguments, variables=None):
    return Python(*arguments, variables=variables).finish()
