"""The cluster examples, without a cluster: the script meets stand-ins for Slurm's commands."""

import os
import subprocess
from pathlib import Path

import pytest
import yaml

from onward.errors import EXIT_BAD_INPUT, EXIT_STOPPED

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("code", [0, 1, EXIT_BAD_INPUT, EXIT_STOPPED])
def test_the_batch_script_requeues_only_after_a_stop(tmp_path, code):
    commands = {"srun": f'echo "$@"; exit {code}', "scontrol": '[ "$1" = show ] && printf "a\\nb\\n" || echo "$@"'}
    for name, body in commands.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2"}
    script = ["bash", EXAMPLES / "slurm.sbatch", "job.yaml"]
    result = subprocess.run(script, env=variables, capture_output=True, text=True)
    assert result.returncode == code
    assert "onward train job.yaml --nnodes 2 --nproc-per-node 8 --rdzv-endpoint a:29400" in result.stdout
    assert ("requeue 7" in result.stdout) == (code == EXIT_STOPPED)


def test_the_kubernetes_job_follows_the_exit_codes_and_its_own_names():
    service, job = yaml.safe_load_all((EXAMPLES / "kubernetes-job.yaml").read_text())
    rules, pod = job["spec"]["podFailurePolicy"]["rules"], job["spec"]["template"]["spec"]
    actions = {code: rule["action"] for rule in rules for code in rule.get("onExitCodes", {}).get("values", ())}
    assert actions == {EXIT_BAD_INPUT: "FailJob", EXIT_STOPPED: "Ignore"}
    flags = dict(argument.split("=") for argument in pod["containers"][0]["args"])
    assert int(flags["--nnodes"]) == job["spec"]["completions"] == job["spec"]["parallelism"]
    assert pod["subdomain"] == service["metadata"]["name"]
    assert flags["--rdzv-endpoint"].startswith(f"{job['metadata']['name']}-0.{pod['subdomain']}:")
