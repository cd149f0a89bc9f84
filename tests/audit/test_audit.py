"""`onward audit`, in its three forms."""

import json
import re
import socket
import sys

import pytest

from onward.audit import runner
from support import PROJECT, SHARED, tiny
from support.grpo import with_reward
from support.processes import Python, run_python

NUMBER = r"\d\.\d{9}e[+-]\d\d"
LINE = re.compile(
    rf"seed=(\d+) scenario=(\w+) exact=(true|false) first_divergent_step=(None|\d+) max_param_error=({NUMBER}) "
    rf"next_batch_match=(true|false) lr_error=({NUMBER})"
)
# The learning rate is 0.03 * 0.7**3 after 12 steps, and 0.03 * 0.7**2 where the scheduler starts again after step 5.
LATE = f"{0.03 * (0.7**2 - 0.7**3):.9e}"
ZERO = f"{0:.9e}"
PATTERN = [
    ("full_boundary", "true", "None", "true", ZERO),
    ("model_optimizer_only", "false", "6", "false", LATE),
    ("omit_rng", "false", "6", "true", ZERO),
    ("omit_stream", "false", "6", "false", ZERO),
    ("omit_scheduler", "false", "9", "true", LATE),
    ("full_mid_accumulation", "true", "None", "true", ZERO),
    ("mid_without_gradients", "false", "6", "true", ZERO),
]

SCRIPT = """
import copy, os, sys, time, numpy, torch, onward
fault = sys.argv[1]
def build():
    return torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
if fault == "unseeded":
    torch.seed()
    model = build()
with onward.Run(sys.argv[2], save_steps=1) as run:
    model = model if fault == "unseeded" else build()
    ema, noise, counts = copy.deepcopy(model), numpy.random.default_rng(0), {"steps": 0}
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1000)
    tracked = dict(model=model, optimizer=optimizer, scheduler=scheduler, ema=ema, noise=noise, counts=counts)
    run.track(**{name: value for name, value in tracked.items() if name != fault})
    pending = 0.0
    size = 4 if fault == "single" else 2 // int(os.environ.get("WORLD_SIZE", 1))
    for micro in run.batches(torch.randn(20, 2), batch_size=4, micro_batch_size=size, steps=50):
        loss = (model(micro.batch) - noise.normal() - counts["steps"]).square().mean()
        (loss * micro.weight).backward()
        run.log(loss=loss, now=time.time())
        pending += loss.item()
        if micro.last:
            run.reduce_gradients()
            if fault == "pending":
                model[0].bias.grad += pending
            optimizer.step(); scheduler.step(); optimizer.zero_grad()
            counts["steps"], pending = counts["steps"] + 1, 0.0
            for average, weight in zip(ema.parameters(), model.parameters()):
                average.data.lerp_(weight.data, 0.1)
open(sys.argv[2] + ".done", "w").close()
"""


def cases(text):
    return [LINE.fullmatch(line).groups() for line in text.splitlines()]


@pytest.fixture
def forked(monkeypatch):
    """The audit's processes are real, but forked. `ranks[0]` of them run each command, as under a launcher."""
    ranks = [1]

    def execute(command, variables, output):
        assert command[0] == sys.executable
        if ranks[0] > 1:
            with socket.create_server(("127.0.0.1", 0)) as server:
                port = server.getsockname()[1]
            rendezvous = {
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(port),
                "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
            }
            variables = variables | rendezvous | {"WORLD_SIZE": str(ranks[0])}
        started = [Python(*command[1:], variables=variables | {"RANK": str(rank)}) for rank in range(ranks[0])]
        ended = [process.finish() for process in started]
        output.write_text("".join(each.stdout for each in ended))
        return ended[0].returncode

    monkeypatch.setattr(runner, "execute", execute)
    return ranks


@pytest.fixture
def audit_script(cli, tmp_path, forked):
    (tmp_path / "train.py").write_text(SCRIPT)
    return lambda fault, *options: cli(
        "audit", "--steps", 5, *options, "--", sys.executable, tmp_path / "train.py", fault, tmp_path / "run"
    )


def test_the_built_in_job_shows_what_a_checkpoint_must_hold(cli):
    result = cli("audit", "--seeds", "0,123456")
    found = cases(result.stdout)
    assert result.returncode == 0
    assert [(*case[:4], *case[5:]) for case in found] == [(seed, *row) for seed in ("0", "123456") for row in PATTERN]
    errors = [float(case[4]) for case in found if case[2] == "false"]
    assert len(set(errors)) == 10 and min(errors) > 0
    assert all(case[4] == ZERO for case in found if case[2] == "true")


@pytest.mark.shared
def test_the_pattern_is_that_of_the_reference_record():
    recorded = cases((SHARED / "reference/resume_audit.txt").read_text())
    assert [(*case[1:4], *case[5:]) for case in recorded] == PATTERN * 5


def test_the_built_in_audit_fails_when_the_engine_loses_gradients(cli, monkeypatch):
    monkeypatch.setattr("onward.checkpoint.stateful.GradientsState.restore", lambda *arguments: None)
    result = cli("audit", "--seeds", 1, "--json")
    by_name = {case["scenario"]: case["exact"] for case in json.loads(result.stdout)["cases"]}
    assert result.returncode == 1 and by_name["full_boundary"] and not by_name["full_mid_accumulation"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_sound_script_passes_and_its_own_run_is_untouched(audit_script, forked, tmp_path, ranks):
    forked[0] = ranks
    result = audit_script("none")
    assert result.returncode == 0, result.stderr
    assert [case[1:3] for case in cases(result.stdout)] == [
        ("full_boundary", "true"),
        ("full_mid_accumulation", "true"),
    ]
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


@pytest.mark.parametrize(
    ("fault", "tensor", "cause"),
    [
        ("optimizer", "model.0.weight", "the optimizer `optimizer` (Adam) was never tracked"),
        ("model", "model.0.weight", "the module `model` (Sequential) was never tracked"),
        ("scheduler", "scheduler", "the scheduler `scheduler` (StepLR) was never tracked"),
        ("ema", "ema", "the module `ema` (Sequential) was never tracked"),
        ("noise", "model.0.weight", "the generator `noise` (Generator) was never tracked"),
        ("counts", "model.0.weight", "These were reset: `counts`"),
    ],
)
def test_what_was_never_tracked_is_named(audit_script, fault, tensor, cause):
    result = audit_script(fault)
    assert result.returncode == 1
    assert [case[2:4] for case in cases(result.stdout)] == [("false", "3")] * 2
    assert f"from step 3, first in {tensor}." in result.stderr and cause in result.stderr


def test_a_sum_that_lives_within_a_step_fails_only_there(audit_script):
    result = audit_script("pending")
    assert [case[2] for case in cases(result.stdout)] == ["true", "false"]
    assert "within a step" in result.stderr and "`pending`" in result.stderr


def test_a_script_that_does_not_repeat_is_reported_as_that(audit_script):
    result = audit_script("unseeded")
    assert result.returncode == 1 and [case[1:4] for case in cases(result.stdout)] == [("repeat", "false", "1")]
    assert "does not repeat" in result.stderr and "before the first step" in result.stderr


def test_steps_of_one_micro_batch_are_audited_only_at_boundaries(audit_script):
    result = audit_script("single")
    assert result.returncode == 0 and "single micro-batch" in result.stderr
    assert [case[1] for case in cases(result.stdout)] == ["full_boundary"]


def test_a_job_is_audited_within_a_step_even_if_it_has_one_micro_batch(cli, job, tmp_path, forked):
    config = tmp_path / "job.yaml"
    settings = job | {"micro_batch_tokens": 4000, "output_dir": tmp_path / "run", "stop_at_step": 1}
    config.write_text(json.dumps(settings, default=str))
    result = cli("audit", config, "--eval-fraction", 0.1, "--steps", 3, "--seed", 7)
    assert result.returncode == 0, result.stderr
    assert [case[:3] for case in cases(result.stdout)] == [
        ("7", name, "true") for name in (runner.BOUNDARY, runner.WITHIN)
    ]
    assert not (tmp_path / "run").exists()


def test_grpo_is_exact_unless_its_reward_never_repeats(cli, grpo, forked):
    result = cli("audit", *tiny.flags(**grpo, beta=0.1, num_iterations=2), "--steps", 4)
    assert result.returncode == 0, result.stderr
    assert [case[1:3] for case in cases(result.stdout)] == [(runner.BOUNDARY, "true"), (runner.WITHIN, "true")]
    result = cli("audit", *tiny.flags(**with_reward(grpo, "unrepeatable")), "--steps", 4)
    assert "A reward may give two values" in result.stderr
    assert result.returncode == 1 and cases(result.stdout)[0][1:3] == ("repeat", "false")


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["--seeds", "1,x"], 2, "whole numbers"),
        (["--"], 2, "a command after --"),
        (["--", "/no/such/program"], 2, "Cannot run"),
        (["--", sys.executable, "-c", "pass"], 2, "nothing to audit"),
        (["--", sys.executable, "-c", "1 / 0"], 1, "ZeroDivisionError"),
        (["--", sys.executable, "-c", "print('The Hub is down.'); exit(75)"], 75, "The Hub is down."),
        (["--", sys.executable, "-c", "print('No such file.'); exit(2)"], 2, "No such file."),
        (["absent.yaml"], 2, "Cannot read the config"),
    ],
)
def test_what_cannot_be_audited_says_why(cli, arguments, code, words):
    result = cli("audit", *arguments)
    assert result.returncode == code and words in result.stderr and not result.stdout


def test_a_stop_signal_reaches_the_audited_command_and_exits_75(cli, tmp_path):
    script = (
        "import os, pathlib, signal, sys, time\n"
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(pathlib.Path(sys.argv[1]).touch()))\n"
        "os.kill(os.getppid(), signal.SIGUSR1)\n"
        "time.sleep(60)"
    )
    result = cli("audit", "--", sys.executable, "-c", script, tmp_path / "stopped")
    assert result.returncode == 75 and "stopped by SIGUSR1" in result.stderr
    assert (tmp_path / "stopped").exists()


def test_the_example_learns_and_passes_its_audit(cli, tmp_path, forked):
    example = PROJECT / "examples/own_loop.py"
    assert run_python(example, tmp_path / "run", "--steps", 100).returncode == 0
    assert tiny.losses(tmp_path / "run", "eval_accuracy")[-1] > 0.8
    result = cli("audit", "--steps", 3, "--", sys.executable, example, tmp_path / "run")
    assert result.returncode == 0, result.stderr
