"""The launcher, as real processes. Where training itself is not the point, the ranks do a little made-up work."""

import functools
import multiprocessing
import os
import signal
import socket

import psutil
import pytest

from onward.errors import InputError, OnwardError, Stopped
from onward.launch import slurm, supervisor
from onward.launch.launcher import launch
from onward.settings.load import load_settings
from ranks import chores, scenarios
from ranks.harness import free_port, on_ranks
from support import tiny


def test_a_signal_to_the_launcher_saves_and_two_machines_carry_on(cli, short_job, tmp_path):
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


def test_a_time_limit_and_a_killed_launcher_both_save_and_the_same_command_carries_on(short_job, tmp_path):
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
    forking = functools.partial(supervisor.start_processes, start_method="fork")
    monkeypatch.setattr(supervisor, "start_processes", forking)


def two_ranks():
    return load_settings(None, {"model": "unused", "data": "unused", "device": "cpu", "nproc_per_node": 2})


@pytest.mark.parametrize(
    ("chore", "kind", "message"),
    [(chores.refuse, InputError, "^No good.\nMend it.$"), (chores.die_or_hang, OnwardError, "^Rank 1 was killed")],
    ids=["bad input", "killed"],
)
def test_one_failing_rank_ends_the_job(chore, kind, message, monkeypatch, forked_ranks):
    monkeypatch.setattr("onward.launch.supervisor._GRACE_SECONDS", 1)
    before = set(multiprocessing.active_children())
    with pytest.raises(kind, match=message):
        launch(two_ranks(), chore)
    assert set(multiprocessing.active_children()) <= before


def test_ranks_share_the_cores_and_ctrl_c_counts_once(tmp_path, monkeypatch, forked_ranks):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr("torch.get_num_threads", lambda: 6)
    with pytest.raises(Stopped) as stop:
        launch(two_ranks(), functools.partial(chores.press_ctrl_c, tmp_path))
    assert stop.value.reason == "SIGINT"
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["3", "3"]
    assert "OMP_NUM_THREADS" not in os.environ


def test_a_taken_port_is_bad_input(cli, short_job):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        endpoint = f"127.0.0.1:{taken.getsockname()[1]}"
        result = cli("train", *tiny.flags(**short_job, nnodes=2, node_rank=0, rdzv_endpoint=endpoint))
    assert result.returncode == 2 and f"Cannot listen at {endpoint}" in result.stderr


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


@pytest.mark.parametrize(("hosts", "first"), [("a", "a"), ("gpu[07-09,12],cpu3", "gpu07"), ("x,r[1-2]n[3,5]", "x")])
def test_the_first_of_slurms_hosts(hosts, first):
    assert slurm.first_host(hosts) == first


def test_one_task_reports_a_wrong_setting(short_job):
    ended = on_ranks(2, scenarios.train, short_job | {"batch_size": -1}, variables=srun_variables).expect(2)
    assert "batch_size" in ended.outputs[0] and not ended.outputs[1]
