"""`onward doctor` on a CPU, with a tiny job. tests/null_gpu runs it as it is."""

import json
import os
import signal
import subprocess
import tempfile
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from onward.doctor import examination, launches, machine
from onward.doctor.small_job import KILLED_AFTER, SmallJob
from onward.models.fast.scorer import FastLanguageModel
from support.processes import Python

JOB = SmallJob(width=256, gate_width=64, layers=1, vocabulary=64, batch_size=4, lengths=(8, 40))

# A machine that holds more than the plan counts, and whose arithmetic does not repeat.
UNSOUND = """
import os, sys, torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from onward.cli.main import main

ballast = torch.ones(2**27)
register_optimizer_step_post_hook(
    lambda optimizer, *_: optimizer.param_groups[0]["params"][0].data.add_(1e-9 * os.getpid())
)
main(sys.argv[1:])
"""


@pytest.fixture
def doctor(cli, monkeypatch, tmp_path):
    """Its launches are real processes, forked to save the import of torch. `script` takes the place of `-m onward`."""

    def run(*flags, script=None):
        program = ["-m", "onward"]
        if script:
            program = [tmp_path / "script.py"]
            program[0].write_text(script)

        def start(command, stdout, **streams):
            process = Python(*program, *command[command.index("train") :])
            run.launches.append(process)

            def kill():
                if process.poll() is None:
                    os.kill(process.pid, signal.SIGKILL)

            def wait():
                with open(stdout.name, "w") as file:
                    file.write(process.finish().stdout)

            return SimpleNamespace(poll=process.poll, kill=kill, wait=wait)

        monkeypatch.setattr(launches, "subprocess", SimpleNamespace(Popen=start, DEVNULL=subprocess.DEVNULL))
        return cli("doctor", *flags)

    run.launches = []
    monkeypatch.setattr(examination, "small_job", lambda device: JOB)
    monkeypatch.setattr(machine, "_PRODUCT_SIDES", {"cpu": 64})
    monkeypatch.setattr(machine, "_PRODUCT_SECONDS", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return run


def test_a_sound_machine_passes_and_nothing_is_left(doctor, tmp_path):
    result = doctor("--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"], report["software"]["torch"]) == (0, True, torch.__version__), result.stdout
    assert {name: check["status"] for name, check in report["checks"].items()} == dict.fromkeys(
        ("device", "kernels", "resume", "memory", "speed"), "ok"
    )
    assert [process.poll() for process in doctor.launches] == [0, -signal.SIGKILL, 0]
    resume, speed = report["checks"]["resume"]["figures"], report["checks"]["speed"]["figures"]
    assert resume["identical"] and resume["resumed_from_step"] >= KILLED_AFTER
    assert speed["flops_per_second"] == pytest.approx(speed["tokens_per_second"] * JOB.flops_per_token, rel=0.01)
    assert not list(tmp_path.glob("onward-doctor-*"))


def test_the_flops_are_those_of_the_models_matrices(tmp_path):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(JOB.write(tmp_path)["model"]))
    assert JOB.flops_per_token == 6 * sum(weight.numel() for weight in model.parameters() if weight.dim() == 2)


def test_each_fault_is_named_with_what_to_paste(doctor, tmp_path, monkeypatch):
    tool = tmp_path / "bin/nvidia-smi"
    tool.parent.mkdir()
    tool.write_text('#!/bin/sh\ncase "$1" in *name*) echo "Tesla T4, 470.82";; *) echo 470.82;; esac\n')
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tool.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")
    right = FastLanguageModel.scaled_cross_entropy

    def wrong(*arguments, **options):
        return tuple(1.5 * loss for loss in right(*arguments, **options))

    monkeypatch.setattr(FastLanguageModel, "scaled_cross_entropy", wrong)
    result = doctor(script=UNSOUND)
    _, report, _ = result.stdout.split("```")
    assert result.returncode == 1 and "Found 4 faults. Paste this" in result.stdout, result.stdout
    faults = {line.split()[0]: line for line in report.splitlines() if " FAULT " in line}
    assert "Tesla T4 with driver 470.82" in faults["device"] and "stock transformers" in faults["kernels"]
    assert "other bits" in faults["resume"] and "of the predicted" in faults["memory"]
    assert f"torch: {torch.__version__}" in report and "driver: 470.82" in report


def test_a_job_that_crashes_is_a_fault_with_its_last_words(doctor):
    result = doctor("--json", script="import os; print('\\x1b[2Jillegal address', flush=True); os.kill(os.getpid(), 9)")
    checks = json.loads(result.stdout)["checks"]
    assert result.returncode == 1 and checks["memory"]["status"] == checks["speed"]["status"] == "skipped"
    assert "signal 9" in checks["resume"]["summary"] and "illegal address" in checks["resume"]["evidence"]
    assert "\x1b" not in result.stdout + result.stderr


def test_a_stop_signal_ends_the_doctor_and_its_job(doctor, tmp_path):
    result = doctor(script=f"import os, time; os.kill({os.getpid()}, 15); time.sleep(600)")
    assert result.returncode == 75 and "stopped by SIGTERM" in result.stderr
    assert [process.poll() for process in doctor.launches] == [-signal.SIGKILL]
    assert not list(tmp_path.glob("onward-doctor-*"))
