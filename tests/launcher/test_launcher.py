"""The launcher, as real processes. Where training itself is not the point, the ranks do a little made-up work."""

import functools
import multiprocessing
import os
import signal
import socket
from types import SimpleNamespace

import psutil
import pytest

from onward.errors import InputError, OnwardError, Stopped, TemporaryError
from onward.launcher import agent, slurm
from onward.launcher.launch import launch
from onward.settings.load import load_settings
from support import chores, scenarios, tiny
from support.ranks import free_port, on_ranks, torchrun_variables


def test_a_signal_to_the_launcher_saves_and_two_machines_resume(cli, short_job, tmp_path):
    job = short_job | {"max_steps": 5000, "save_steps": 1, "parallel": "fsdp", "output_dir": tmp_path / "run"}
    process = tiny.start_onward("train", *tiny.flags(**job, nproc_per_node=2))
    try:
        tiny.wait_until(lambda: tiny.checkpoint_names(tmp_path / "run"), process)
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
        ports = [port for member in family for port in member.net_connections() if port.status == "LISTEN"]
        assert {port.laddr.ip for port in ports} == {"127.0.0.1"}
        process.send_signal(signal.SIGUSR1)
        _, output = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 75 and output.count("Stopped by SIGUSR1") == output.count("Model:") == 1, output
    assert "--nproc-per-node 2" in cli("status", tmp_path / "run").stdout

    last = tiny.record(tmp_path / "run")["step"] + 2
    job |= {"nnodes": 2, "rdzv_endpoint": f"127.0.0.1:{free_port()}", "stop_at_step": last}
    machines = on_ranks(2, scenarios.train_as_machine, job, variables=lambda rank, *_: {"NODE": str(rank)}).expect(75)
    assert "ranks_per_node: was 2, now 1" in machines.outputs[0] and "Model:" not in machines.outputs[1]
    assert tiny.checkpoint_names(tmp_path / "run")[-1] == f"step-{last:08d}"


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_time_limit_and_a_killed_launcher_both_save_and_the_same_command_resumes(short_job, tmp_path):
    def launched(settings, **options):
        return on_ranks(1, scenarios.launcher, settings, variables=lambda *_: {}, **options)

    job = short_job | {"nproc_per_node": 2, "output_dir": tmp_path}
    assert "Stopped by time_limit" in launched(job | {"time_limit": "0.001s"}).expect(75).output
    launched(job, killed_at=(1, 0)).expect(-signal.SIGKILL)
    orphans = [int(path.stem) for path in tmp_path.glob("*.pid")]
    tiny.wait_until(lambda: not any(map(is_running, orphans)), seconds=60)
    assert len(orphans) == 2 and tiny.record(tmp_path)["status"] == "stopped"
    assert "bit for bit" in launched(job).expect(0).output


@pytest.fixture
def forked_ranks(monkeypatch):
    """A spawned rank would import torch for seconds."""
    forking = functools.partial(agent.start_processes, start_method="fork")
    monkeypatch.setattr(agent, "start_processes", forking)


def two_ranks():
    return load_settings(None, {"model": "unused", "data": "unused", "device": "cpu", "nproc_per_node": 2})


@pytest.mark.parametrize(
    ("chore", "kind", "message"),
    [
        (chores.refuse, InputError, "^No good.\nMend it.$"),
        (chores.die_or_hang, OnwardError, "^Rank 1 was killed"),
        (chores.meet_an_outage, TemporaryError, "^The Hub is down.\nTry again.$"),
    ],
    ids=["bad input", "killed", "outage"],
)
def test_one_failing_rank_ends_the_job(chore, kind, message, monkeypatch, forked_ranks):
    monkeypatch.setattr("onward.launcher.agent._GRACE_SECONDS", 1)
    before = set(multiprocessing.active_children())
    with pytest.raises(kind, match=message) as raised:
        launch(two_ranks(), chore)
    assert raised.type is kind
    assert set(multiprocessing.active_children()) <= before


def test_ranks_share_the_cores_and_ctrl_c_counts_once(tmp_path, monkeypatch, forked_ranks):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr("torch.get_num_threads", lambda: 6)
    with pytest.raises(Stopped) as stop:
        launch(two_ranks(), functools.partial(chores.press_ctrl_c, tmp_path))
    assert stop.value.reason == "SIGINT"
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["3", "3"]
    assert "OMP_NUM_THREADS" not in os.environ


def test_the_launcher_passes_a_hang_up_on(forked_ranks):
    with pytest.raises(Stopped) as stop:
        launch(two_ranks(), chores.hang_up_the_launcher)
    assert stop.value.reason == "SIGHUP"


def two_machines(chore):
    endpoint = f"127.0.0.1:{free_port()}"
    return on_ranks(
        2, scenarios.launch_on_two_machines, endpoint, chore, variables=lambda node, *_: {"NODE": str(node)}
    )


@pytest.mark.parametrize(
    ("chore", "code", "words"),
    [
        (chores.crash_and_break_the_connection, 1, "ZeroDivisionError"),
        (chores.refuse, 2, "No good."),
        (chores.meet_an_outage, 75, "The Hub is down."),
    ],
    ids=["crash", "bad input", "outage"],
)
def test_all_machines_exit_as_the_one_that_failed(chore, code, words):
    assert all(words in output for output in two_machines(chore).expect(code).outputs)


@pytest.mark.parametrize(("node", "words"), [(0, "The first machine"), (1, "has not answered")])
def test_a_lost_machine_calls_for_a_retry(node, words):
    ended = two_machines(functools.partial(chores.lose_a_machine, node))
    assert ended.codes[1 - node] == 75 and words in ended.outputs[1 - node]


def test_one_ranks_outage_is_every_ranks_exit_75_under_another_launcher(short_job, tmp_path):
    ended = on_ranks(2, scenarios.train_in_an_outage, short_job | {"output_dir": tmp_path / "run"}).expect(75)
    assert ended.output.count("The Hub is down.") == 1


def test_a_rank_that_waits_for_others_says_so_and_can_be_stopped():
    ended = on_ranks(
        1, scenarios.join_alone, signal.SIGTERM, variables=lambda *_: torchrun_variables(1, 2, free_port())
    )
    assert "Waiting for 2 ranks" in ended.expect(75).output


def test_a_rendezvous_that_times_out_calls_for_a_retry(cli, short_job, monkeypatch):
    monkeypatch.setattr("onward.launcher.rendezvous._ARRIVAL_SECONDS", 0)
    result = cli("train", *tiny.flags(**short_job, nnodes=2, node_rank=0, rdzv_endpoint=f"127.0.0.1:{free_port()}"))
    assert result.returncode == 75 and "did not all join" in result.stderr


@pytest.mark.parametrize("node_ranks", [[0, 1, 1, 2], [0, None, None, None]], ids=["numbered", "unnumbered"])
def test_a_machine_that_is_replaced_while_they_wait_counts_once(tmp_path, node_ranks):
    ended = on_ranks(4, scenarios.meet_with_a_replacement, f"127.0.0.1:{free_port()}", tmp_path, node_ranks).expect(0)
    assert sorted(ended.outputs[place].split()[-1] for place in (0, 2, 3)) == ["0", "1", "2"]


def test_a_taken_port_calls_for_a_retry(cli, short_job):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        endpoint = f"127.0.0.1:{taken.getsockname()[1]}"
        result = cli("train", *tiny.flags(**short_job, nnodes=2, node_rank=0, rdzv_endpoint=endpoint))
    assert result.returncode == 75 and f"Cannot listen at {endpoint}" in result.stderr


def test_machines_number_their_ranks_and_hear_of_a_failure():
    """Without node_rank, and with 2, 3 and 4 ranks."""
    ended = on_ranks(3, scenarios.meet, f"127.0.0.1:{free_port()}", [None] * 3).expect(0)
    lines = [output.splitlines()[-1].split() for output in ended.outputs]
    assert sorted(int(rank) for line in lines for rank in line[1:]) == list(range(9))
    assert {line[0] for line in lines} == {"Broken."}


def test_two_machines_with_one_node_rank_are_refused():
    ended = on_ranks(3, scenarios.meet, f"127.0.0.1:{free_port()}", [0, 1, 1]).expect(1)
    assert all("do not make one job" in output for output in ended.outputs)


def test_a_machine_that_restarts_early_waits_for_the_next_job():
    ended = on_ranks(2, scenarios.meet_again, f"127.0.0.1:{free_port()}").expect(0)
    assert "Waiting for it to end" in ended.outputs[1]


def srun_variables(task, tasks, port):
    names = ("PROCID", "LOCALID", "NTASKS", "STEP_NUM_TASKS", "STEP_ID", "STEP_NUM_NODES", "JOB_ID")
    values = (task, task, tasks, tasks, 0, 1, 7)
    return {f"SLURM_{name}": str(value) for name, value in zip(names, values, strict=True)} | {"MASTER_PORT": str(port)}


def test_the_tasks_of_srun_are_ranks(short_job, tmp_path):
    ended = on_ranks(2, scenarios.train, short_job | {"output_dir": tmp_path / "run"}, variables=srun_variables)
    assert "Ranks:     2" in ended.expect(0).outputs[0] and not ended.outputs[1]


def test_a_batch_script_is_one_process_and_a_task_a_machine_is_a_launcher(monkeypatch):
    for name, value in {"SLURM_NTASKS": "2", "SLURM_PROCID": "1"}.items():
        monkeypatch.setenv(name, value)
    settings = two_ranks().model_copy(update={"nnodes": 2})
    assert slurm.adopt(settings).node_rank is None
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    assert slurm.adopt(settings).node_rank == 1 and "WORLD_SIZE" not in os.environ


@pytest.fixture
def slurm_step(monkeypatch):
    """Sets a step's variables in a copy of the environment, which `adopt` adds to."""
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def enter(task, tasks, **more):
        os.environ.update(srun_variables(task, tasks, 29400) | {f"SLURM_{name}": text for name, text in more.items()})
        slurm.adopt(two_ranks().model_copy(update={"nproc_per_node": 1}))

    return enter


@pytest.mark.parametrize(
    ("variables", "here"),
    [
        ({"STEP_TASKS_PER_NODE": "4(x2),2", "NODEID": "1"}, "4"),
        ({"STEP_TASKS_PER_NODE": "4(x2),2", "NODEID": "2"}, "2"),
        ({"TASKS_PER_NODE": "8(x2)", "STEP_NUM_NODES": "2"}, "5"),
    ],
)
def test_a_task_knows_how_many_share_its_machine(slurm_step, variables, here):
    slurm_step(7, 10, STEP_NODELIST="localhost", **variables)
    assert os.environ["LOCAL_WORLD_SIZE"] == here


@pytest.mark.parametrize(
    ("ancestors", "terminal", "ranks"),
    [
        (["bash", "slurmstepd"], "/dev/pts/1", None),
        (["bash", "tmux"], "/dev/pts/2", None),
        (["slurmstepd"], "/dev/pts/1", "4"),
        (["bash", "slurmstepd"], None, "4"),
    ],
    ids=["the shell", "tmux", "srun --pty onward", "a script under a later srun"],
)
def test_the_shell_of_srun_pty_is_one_process(slurm_step, monkeypatch, ancestors, terminal, ranks):
    parents = [SimpleNamespace(name=lambda name=name: name) for name in ancestors]
    monkeypatch.setattr(psutil.Process, "parents", lambda self: parents)
    monkeypatch.setattr(psutil.Process, "terminal", lambda self: terminal)
    slurm_step(0, 4, PTY_PORT="40000")
    assert os.environ.get("WORLD_SIZE") == ranks


@pytest.mark.parametrize(("hosts", "first"), [("a", "a"), ("gpu[07-09,12],cpu3", "gpu07"), ("x,r[1-2]n[3,5]", "x")])
def test_the_first_of_slurms_hosts(hosts, first):
    assert slurm.first_host(hosts) == first


def test_one_task_reports_a_wrong_setting(short_job):
    ended = on_ranks(2, scenarios.train, short_job | {"batch_size": -1}, variables=srun_variables).expect(2)
    assert "batch_size" in ended.outputs[0] and not ended.outputs[1]
