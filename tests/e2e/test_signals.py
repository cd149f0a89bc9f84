"""Real signals to real processes."""

import json
import os
import signal
import textwrap

import psutil
import pytest

import onward
from support import loop, tiny
from support.processes import Python, run_python
from support.tiny import flags


def options(**given):
    return json.dumps(given)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def sabotaged(folder, code):
    """A script that runs `code`, and then the onward command. `on_call` acts before the nth call of a function."""
    head = """
        import itertools, os, signal
        from onward.cli.main import main
        from onward.engine import checkpointer
        from onward import atomic_io
        from onward.train.trainer import Trainer
        from onward.train import job, results

        def on_call(owner, name, nth, *kinds, where=lambda *arguments: True):
            original, calls = getattr(owner, name), itertools.count(1)
            def wrapped(*arguments, **options):
                if where(*arguments) and next(calls) == nth:
                    for kind in kinds:
                        os.kill(os.getpid(), kind)
                return original(*arguments, **options)
            setattr(owner, name, wrapped)
    """
    (folder / "sabotaged.py").write_text(f"{textwrap.dedent(head)}\n{code}\nmain()\n")
    return folder / "sabotaged.py"


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGINT", "SIGHUP", "SIGUSR2", "SIGXCPU"])
def test_a_signal_to_the_whole_group_saves_within_the_step(tmp_path, ends_the_same, name):
    """With random augmentation in loader workers, whose number then changes."""
    kind = signal.Signals[name]
    first = run_python(loop.__file__, tmp_path, options(signal_at=[kind, 5, 1], batches={"num_workers": 2}))
    assert first.returncode == 75, first.stdout
    assert "after the loop" not in first.stdout and "Traceback" not in first.stdout
    assert tiny.checkpoint_names(tmp_path) == ["step-00000004.0001"]
    assert run_python(loop.__file__, tmp_path, options(batches={"num_workers": 1})).returncode == 0
    ends_the_same(tmp_path)


def test_loader_workers_leave_with_a_killed_run(tmp_path, ends_the_same):
    job = options(signal_at=[signal.SIGKILL, 3, 1], batches={"num_workers": 2}, save_steps=2, padding=50_000)
    killed = run_python(loop.__file__, tmp_path, job)
    assert killed.returncode == -signal.SIGKILL
    workers = [int(word) for word in killed.stdout.split("workers:")[1].split()[:2]]
    loop.train(tmp_path)
    ends_the_same(tmp_path)
    tiny.wait_until(lambda: all(map(is_gone, workers)), seconds=60)


def test_a_signal_after_the_last_micro_batch_is_not_swallowed(tmp_path, ends_the_same):
    with pytest.raises(onward.Stopped), onward.Run(tmp_path / "a") as run:
        assert len(list(run.batches([1, 2], batch_size=1))) == 2
        signal.raise_signal(signal.SIGTERM)
    assert tiny.checkpoint_names(tmp_path / "a") == ["step-00000002"]
    seen = []
    loop.stopped(tmp_path / "b", after_pass=loop.signal_at(8, 2))
    loop.train(tmp_path / "b", seen=seen)
    assert not seen and tiny.record(tmp_path / "b")["status"] == "complete"
    ends_the_same(tmp_path / "b")


def test_the_handlers_are_put_back(tmp_path):
    before = [signal.getsignal(kind) for kind in signal.valid_signals()]
    loop.stopped(tmp_path, after_pass=loop.signal_at(1, 1))
    assert [signal.getsignal(kind) for kind in signal.valid_signals()] == before


def test_a_second_process_is_refused_while_the_first_runs(tmp_path, ends_the_same, cli):
    first = Python(loop.__file__, tmp_path, options(signal_at=[signal.SIGSTOP, 3, 1]))
    try:
        tiny.wait_until(lambda: psutil.Process(first.pid).status() == psutil.STATUS_STOPPED, first)
        with pytest.raises(onward.InputError, match="in use"):
            loop.train(tmp_path)
        assert ": running" in cli("status", tmp_path).stdout
    finally:
        os.kill(first.pid, signal.SIGCONT)
    assert first.finish().returncode == 0
    ends_the_same(tmp_path)


SABOTAGE = {
    "SIGTERM within a step, again in the save, and again at the exit": (
        "on_call(Trainer, 'accumulate', 1, signal.SIGTERM, where=lambda _, micro: micro.step == 3)\n"
        "on_call(checkpointer, 'write_rank', 2, signal.SIGTERM, signal.SIGTERM)\n"
        "import atexit; atexit.register(os.kill, os.getpid(), signal.SIGTERM)",
        75,
        "step-00000002.0001",
    ),
    "a second Ctrl-C in the save": (
        "on_call(Trainer, 'accumulate', 1, signal.SIGINT, where=lambda _, micro: micro.step == 3)\n"
        "on_call(checkpointer, 'write_rank', 2, signal.SIGINT)",
        130,
        "The last checkpoint is step-00000002",
    ),
    "SIGTERM in an evaluation": (
        "from onward.train.evaluation import Evaluation; on_call(Evaluation, 'run', 3, signal.SIGTERM)",
        75,
        "step-00000004",
    ),
    "SIGTERM in the last evaluation": (
        "from onward.train.evaluation import Evaluation; on_call(Evaluation, 'run', 5, signal.SIGTERM)",
        75,
        "step-00000008",
    ),
    "SIGTERM before training": ("on_call(job, 'run_job', 1, signal.SIGTERM)", 75, "before training began"),
    "SIGTERM in the export": ("on_call(results, 'write_model', 1, signal.SIGTERM)", 0, "Complete at step 8"),
    "SIGKILL in the export": (
        "on_call(atomic_io, 'sync', 1, signal.SIGKILL, where=lambda path: path.name == 'config.json')",
        -signal.SIGKILL,
        "",
    ),
    "SIGKILL in a save": (
        "on_call(atomic_io, 'replace_file', 2, signal.SIGKILL, where=lambda path, _: path.name == 'manifest.json')",
        -signal.SIGKILL,
        "",
    ),
}


def test_the_train_command_resumes_after_each_kind_of_signal(cli, job, tmp_path, ends_the_same, no_report):
    settings = ("train", *flags(**job, save_steps=2, eval_fraction=0.1))
    assert cli(*settings, "--output-dir", tmp_path / "a").returncode == 0
    for number, (name, (code, exit_code, words)) in enumerate(SABOTAGE.items()):
        run = tmp_path / str(number)
        first = run_python(sabotaged(tmp_path, code), *settings, "--output-dir", run)
        assert first.returncode == exit_code and words in first.stdout, (name, first.stdout)
        assert "Traceback" not in first.stdout, name
        assert (run / "final/config.json").exists() == (exit_code == 0), name
        assert cli(*settings, "--output-dir", run).returncode == 0, name
        ends_the_same(run, tmp_path / "a")
        weights = [(folder / "final/model.safetensors").read_bytes() for folder in (run, tmp_path / "a")]
        assert weights[0] == weights[1], name


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="looks into /proc")
def test_a_signal_during_the_imports_of_a_cold_start_exits_75(job, tmp_path):
    process = tiny.start_onward("train", *flags(**job, output_dir=tmp_path / "run"))
    tiny.wait_until(lambda: any("torch" in part.path for part in psutil.Process(process.pid).memory_maps()), process)
    process.send_signal(signal.SIGTERM)
    _, errors = process.communicate(timeout=300)
    assert process.returncode == 75 and "Traceback" not in errors
    assert not (tmp_path / "run").exists()
