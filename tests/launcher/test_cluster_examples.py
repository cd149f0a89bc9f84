"""The cluster examples, without a cluster: the script runs against fake Slurm commands."""

import os
import subprocess
from pathlib import Path

import pytest
import yaml

from onward.errors import EXIT_BAD_INPUT, EXIT_STOPPED
from onward.settings.units import parse_duration

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_batch_script(folder, srun, **variables):
    commands = {"srun": f'echo "$@"; {srun}', "scontrol": '[ "$1" = show ] && printf "a\\nb\\n" || echo "$@"'}
    for name, body in commands.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    variables |= {"PATH": f"{folder}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2"}
    script = ["bash", EXAMPLES / "slurm.sbatch", "job.yaml"]
    return subprocess.run(script, env=variables, capture_output=True, text=True)


@pytest.mark.parametrize("code", [0, 1, EXIT_BAD_INPUT, EXIT_STOPPED])
def test_the_batch_script_requeues_only_after_exit_75(tmp_path, code):
    result = run_batch_script(tmp_path, f"exit {code}")
    assert result.returncode == code
    assert "onward train job.yaml --nnodes 2 --nproc-per-node 8 --rdzv-endpoint a:29400" in result.stdout
    assert ("requeue 7" in result.stdout) == (code == EXIT_STOPPED)


def test_the_batch_script_outlives_scancel_and_does_not_requeue(tmp_path):
    result = run_batch_script(tmp_path, "kill -TERM $PPID; exit 75")
    assert result.returncode == 75 and "requeue 7" not in result.stdout


def test_the_batch_script_does_not_requeue_for_ever(tmp_path):
    result = run_batch_script(tmp_path, "exit 75", SLURM_RESTART_COUNT="50")
    assert "requeue 7" not in result.stdout and "Not requeued" in result.stderr


def test_the_kubernetes_job_follows_the_exit_codes_and_its_own_names():
    service, job = yaml.safe_load_all((EXAMPLES / "kubernetes-job.yaml").read_text())
    rules, pod = job["spec"]["podFailurePolicy"]["rules"], job["spec"]["template"]["spec"]
    actions = {code: rule["action"] for rule in rules for code in rule.get("onExitCodes", {}).get("values", ())}
    assert actions == {EXIT_BAD_INPUT: "FailJob", EXIT_STOPPED: "Ignore"}
    assert job["spec"]["activeDeadlineSeconds"] > 0  # the one bound on exits that are ignored
    flags = dict(argument.split("=") for argument in pod["containers"][0]["args"])
    assert int(flags["--nnodes"]) == job["spec"]["completions"] == job["spec"]["parallelism"]
    assert parse_duration(flags["--remote-timeout"]) < pod["terminationGracePeriodSeconds"] and flags["--remote-dir"]
    assert pod["subdomain"] == service["metadata"]["name"]
    assert flags["--rdzv-endpoint"].startswith(f"{job['metadata']['name']}-0.{pod['subdomain']}:")


def test_the_skypilot_job_gives_each_machine_its_place_and_passes_exit_75_on(tmp_path):
    task = yaml.safe_load((EXAMPLES / "skypilot.yaml").read_text())
    (tmp_path / "onward-venv/bin").mkdir(parents=True)
    (tmp_path / "onward-venv/bin/activate").write_text(f"PATH={tmp_path}:$PATH")
    (tmp_path / "onward").write_text('#!/bin/sh\necho "$@"; exit 75\n')
    (tmp_path / "onward").chmod(0o755)
    given = {"NUM_NODES": "2", "NUM_GPUS_PER_NODE": "8", "NODE_RANK": "1", "NODE_IPS": "a\nb"}
    variables = {f"SKYPILOT_{name}": value for name, value in given.items()} | task["envs"]
    variables |= {"HOME": str(tmp_path), "PATH": os.defpath}
    result = subprocess.run(["bash", "-c", task["run"]], env=variables, capture_output=True, text=True)
    assert [result.returncode] == task["resources"]["job_recovery"]["recover_on_exit_codes"]
    assert "--nnodes 2 --nproc-per-node 8 --node-rank 1 --rdzv-endpoint a:29400" in result.stdout
    assert f"--remote-dir {task['envs']['REMOTE_DIR']}" in result.stdout
