"""Checks onward on a GPU machine with no network, from a clone. It is what `make check-gpu` runs.

    python benchmarks/check_gpu.py                  # every part, the most telling first
    python benchmarks/check_gpu.py doctor tests     # some of them

Each part ends within 8 minutes, and writes each figure to the JSON file as soon as it has it. This process imports
no torch, so it holds none of the GPU's memory.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from gpu_packages import PROJECT, python_path

PART_SECONDS = 460
GOAL = 1.5  # times the tuned Trainer
PEERS = {"unsloth": "unsloth", "liger": "liger_kernel", "trl": "trl"}  # and the package that each needs
TRIALS = Path(__file__).with_name("gpu_trials.py")


class Part:
    """One part's figures, its clock, and the processes that it runs."""

    def __init__(self, name: str, options: argparse.Namespace, variables: dict[str, str]) -> None:
        self.name, self.options, self.variables = name, options, variables
        self.figures: dict = {"status": "unfinished", "started": datetime.now(UTC).isoformat(timespec="seconds")}
        self._began = time.monotonic()
        self.save()

    def save(self) -> None:
        """The other parts' figures stay in the file."""
        path = self.options.figures
        self.figures["seconds"] = round(time.monotonic() - self._began)
        document = json.loads(path.read_text()) if path.exists() else {}
        draft = path.with_name(f"{path.name}.draft")
        draft.write_text(json.dumps(document | {self.name: self.figures}, indent=2) + "\n")
        draft.replace(path)

    def run(self, arguments: list, read: Callable[[str], None], **streams) -> str | None:
        """Runs Python in the time that is left, and gives `read` each line of stdout. Returns what went wrong."""
        seconds = self._began + PART_SECONDS - time.monotonic()
        if seconds <= 0:
            return "the part had no time left"
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=PROJECT,
            env=self.variables,
            stdout=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,  # so that its own children end with it
            **streams,
        )

        def end() -> None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        timer = threading.Timer(seconds, end)
        timer.start()
        try:
            for line in process.stdout:
                read(line)
            code = process.wait()
        finally:
            timer.cancel()
            end()
        if code and time.monotonic() >= self._began + PART_SECONDS:
            return "it ran out of time"
        return f"it ended with exit code {code}" if code else None


def doctor(part: Part) -> bool:
    lines: list[str] = []
    failure = part.run(["-m", "onward", "doctor", "--json"], lines.append)
    if not lines:
        part.figures["error"] = failure
        return False
    part.figures |= json.loads("".join(lines))
    if part.figures["checks"]["device"]["figures"].get("device") != "cuda":
        part.figures["error"] = "torch has no CUDA device here"
    return not failure and "error" not in part.figures


def tests(part: Part) -> bool:
    """Only the files with GPU tests are collected, since others import packages that a bare machine lacks."""
    files = [path for path in sorted(PROJECT.glob("tests/**/test_*.py")) if "pytest.mark.gpu" in path.read_text()]
    outcomes = part.figures["tests"] = {}

    def read(line: str) -> None:
        print(line, end="", flush=True)
        if match := re.match(r"(tests/\S+::.+?) (PASSED|FAILED|ERROR|SKIPPED)\b", line):
            outcomes[match[1]] = match[2].lower()
            part.save()

    options = ["-m", "gpu", "--verbose", "--tb=short", "--show-capture=no", "--color=no", "-p", "no:cacheprovider"]
    if failure := part.run(["-m", "pytest", *options, *files], read):
        part.figures["error"] = failure
    elif "passed" not in outcomes.values():
        part.figures["error"] = "every test was skipped"
    return "error" not in part.figures


def take_trial(part: Part, trainer: str, model: str, work: Path) -> None:
    """A trial prints a line of JSON for each configuration that it has tried."""
    results = part.figures["trials"].setdefault(trainer, [])

    def read(line: str) -> None:
        if line.startswith('{"choice"'):
            results.append(json.loads(line))
            print(f"{trainer}: {line}", end="", flush=True)
            part.save()

    with (work / "errors.txt").open("w+", errors="replace") as errors:
        arguments = [TRIALS, trainer, model, work, f"--layers={part.options.layers}", f"--steps={part.options.steps}"]
        if failure := part.run(arguments, read, stderr=errors):
            errors.seek(0)
            results.append({"error": failure, "last_lines": errors.read().splitlines()[-20:]})
            print(f"{trainer}: {failure}", *results[-1]["last_lines"], sep="\n", flush=True)
    part.save()


def race(part: Part, model: str, rivals: list[str], if_time_is_left: tuple[str, ...] = ()) -> bool:
    """False if onward or the plain Trainer fails. Another's failure, and a model that does not fit, are findings."""
    trials = part.figures["trials"] = {}
    with tempfile.TemporaryDirectory(prefix="onward-check-gpu-") as scratch:
        take_trial(part, "model", model, Path(scratch))
        if "parameters" in trials["model"][-1]:
            for trainer in ("onward", *rivals, *if_time_is_left):
                take_trial(part, trainer, model, Path(scratch))
    speeds = {name: [result.get("tokens_per_second", 0) for result in results] for name, results in trials.items()}
    if ours := speeds.get("onward", [0])[0]:
        part.figures["onward_times"] = {
            name: round(ours / max(speeds[name]), 2) for name in rivals if any(speeds[name])
        }
    return not any("error" in result for name in ("model", "onward", "trainer") for result in trials.get(name, ()))


def beside_trainer(part: Part, model: str) -> bool:
    is_sound = race(part, model, ["trainer", "trainer_compiled"], ("onward_not_deterministic",))
    if ratios := part.figures.get("onward_times"):
        part.figures["meets_goal"] = min(ratios.values()) >= GOAL
    return is_sound


def beside_peers(part: Part, model: str) -> bool:
    installed = [name for name, package in PEERS.items() if importlib.util.find_spec(package)]
    part.figures["not_installed"] = [name for name in PEERS if name not in installed]
    is_sound = not installed or race(part, model, installed)
    if ratios := part.figures.get("onward_times"):
        part.figures["meets_goal"] = min(ratios.values()) > 1
    return is_sound


PARTS: dict[str, Callable[[Part], bool]] = {
    "doctor": doctor,
    "tests": tests,
    "full-1b": lambda part: beside_trainer(part, "1b"),
    "lora-8b": lambda part: beside_trainer(part, "8b"),
    "peers-1b": lambda part: beside_peers(part, "1b"),
    "peers-8b": lambda part: beside_peers(part, "8b"),
}


def summary(part: Part) -> str:
    figures = part.figures
    words = [f"{figures['status']} in {figures['seconds']} s", figures.get("error")]
    words += [f"onward is {ratio} times {name}" for name, ratio in figures.get("onward_times", {}).items()]
    words += [
        f"{name} has no figure"
        for name, results in figures.get("trials", {}).items()
        if not any(result.keys() & {"tokens_per_second", "parameters"} for result in results)
    ]
    words += [f"{name} is not installed" for name in figures.get("not_installed", ())]
    return f"{part.name}: {'; '.join(filter(None, words))}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--figures", type=Path, default=PROJECT / "build/check-gpu.json")
    parser.add_argument("--steps", type=int, default=16, help="the timed steps of a trial")
    parser.add_argument("--layers", type=int, default=0, help="for a rehearsal: cut the models to so many layers")
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"{unknown[0]} is not a part. The parts are {', '.join(PARTS)}.")
    options.figures.parent.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # which ends a running trial too
    offline = {"HF_HUB_OFFLINE": "1", "UNSLOTH_DISABLE_STATISTICS": "1"}
    variables = os.environ | offline | {"PYTHONPATH": python_path(), "PYTHONUNBUFFERED": "1"}
    parts = []
    for name in options.parts or PARTS:
        print(f"\n== {name}", flush=True)
        parts.append(part := Part(name, options, variables))
        part.figures["status"] = "ok" if PARTS[name](part) else "failed"
        part.save()
    print("", *map(summary, parts), f"The figures are in {options.figures}.", sep="\n")
    sys.exit(any(part.figures["status"] == "failed" for part in parts))


if __name__ == "__main__":
    main()
