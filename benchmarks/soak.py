"""Kills `onward train` at random instants, and checks that every run ends on the uninterrupted run's bits.

    python benchmarks/soak.py --kills 200

Most launches are forked from a process that has imported torch, and draw no report, so that the time goes into
training and saving. The others are the plain command in a new interpreter.
Saves, prunes and the export are short, so a share of the kills is aimed: it comes a random instant after one begins.
"""

import argparse
import contextlib
import gc
import json
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

PHASES = ("start-up", "training", "save", "prune", "export", "leaving")
AIMS = {"anywhere": 5, "training": 5, "save": 5, "prune": 3, "export": 2}
TRAINING_SHARE = 0.25  # the most that a launch gets through before such a kill, so that a run takes many
MODEL = {
    "model_type": "llama",
    "vocab_size": 260,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "attention_dropout": 0.1,
    "tie_word_embeddings": True,
}
# These depend on the clock or the machine.
READINGS = ("memory/", "tokens_per_second")


def write_job(folder: Path) -> list[str]:
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text(json.dumps(MODEL))
    rows = [{"prompt": f"{n} squared", "completion": f"is {n * n}" + "!" * (n % 7)} for n in range(22)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    words = "--from-scratch --tokenizer bytes --batch-size 6 --micro-batch-tokens 60 --max-steps 12 --precision fp32"
    words += " --fast-path false --device cpu --eval-fraction 0.1 --save-steps 2 --save-total-limit 1 --keep-steps 5"
    return ["train", "--model", str(folder / "model"), "--data", str(folder / "rows.jsonl"), *words.split()]


def forked_start(arguments: list[str], output: Path, phase, seconds) -> None:
    """The real command, with notes in shared memory of where it is and of how long each phase took."""
    from onward.cli.main import main
    from onward.engine import checkpointer
    from onward.train import job
    from onward.train.trainer import Trainer

    def note(owner: object, name: str, during: str, after: str | None = None) -> None:
        original = getattr(owner, name)

        def noted(*positional, **named):
            before, began, phase.value = phase.value, time.monotonic(), PHASES.index(during)
            try:
                return original(*positional, **named)
            finally:
                seconds[PHASES.index(during)] = time.monotonic() - began
                phase.value = PHASES.index(after) if after else before

        setattr(owner, name, noted)

    note(Trainer, "train", "training")
    note(checkpointer.Checkpointer, "save", "save")
    note(checkpointer, "prune", "prune")
    note(job, "write_final", "export", after="leaving")
    os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    main(arguments)


class Soak:
    def __init__(self, job: list[str], output: Path, seed: str, cold_share: float, cold_seconds: float) -> None:
        self.job, self.output = job, output
        self.random, self.cold_share = random.Random(seed), cold_share
        self.context = multiprocessing.get_context("fork")
        self.phase = self.context.RawValue("i", 0)
        self.seconds = self.context.RawArray("d", len(PHASES))
        self.until_training, self.cold_seconds = 0.0, cold_seconds
        self.kills: Counter[str] = Counter()

    def fork(self, run: Path):
        self.phase.value = 0
        arguments = ([*self.job, "--output-dir", str(run)], self.output, self.phase, self.seconds)
        process = self.context.Process(target=forked_start, args=arguments)
        process.start()
        return process

    def cold(self, run: Path, kill_after: float) -> int:
        command = [sys.executable, "-m", "onward", *self.job, "--output-dir", str(run)]
        with self.output.open("w") as output, subprocess.Popen(command, stderr=output) as process:
            try:
                return process.wait(kill_after)
            except subprocess.TimeoutExpired:
                process.kill()
                return process.wait()

    def start(self, run: Path, *, kill: bool) -> bool:
        """True once the run is complete."""
        if kill and self.random.random() < self.cold_share:
            code, where = self.cold(run, self.random.uniform(0, self.cold_seconds)), "cold start"
        else:
            process, began = self.fork(run), time.monotonic()
            aim = self.random.choices(list(AIMS), list(AIMS.values()))[0] if kill else "training"
            while process.is_alive() and aim not in ("anywhere", PHASES[self.phase.value]):
                time.sleep(0.001)
            if not kill:
                self.until_training = time.monotonic() - began
            span = self.seconds[PHASES.index("training" if aim == "anywhere" else aim)]
            span *= TRAINING_SHARE if aim in ("anywhere", "training") else 1
            process.join(self.random.uniform(0, span + self.until_training * (aim == "anywhere")) if kill else None)
            process.kill()
            process.join()
            code, where = process.exitcode, PHASES[self.phase.value]
        if code == -signal.SIGKILL:
            self.kills[where] += 1
        elif code != 0:
            sys.exit(f"A launch exited with {code}:\n{self.output.read_text()}")
        return code == 0

    def run(self, run: Path, kills: int, expected: dict[str, object]) -> tuple[Counter[str], list[list[str]]]:
        """The kills by phase, and for each finished run what differs."""
        faults: list[list[str]] = []
        while self.kills.total() < kills:
            # The first run is left alone, to time the phases.
            while not self.start(run, kill=bool(faults) and self.kills.total() < kills):
                pass
            actual = outcome(run)
            faults.append([key for key in expected if actual[key] != expected[key]])
            shutil.rmtree(run)
            print(f"{run.name}: {self.kills.total()} of {kills} kills; differing: {faults[-1]}", file=sys.stderr)
        return self.kills, faults


def soak(job: list[str], run: Path, kills: int, expected: dict[str, object], *options):
    return Soak(job, run.with_suffix(".txt"), *options).run(run, kills, expected)


def run_uninterrupted(job: list[str], run: Path) -> None:
    """In this process, which leaves everything imported for those that are forked from it."""
    from onward.cli.main import main
    from onward.train import results

    results.write_report = lambda *_: []
    with contextlib.suppress(SystemExit):
        main([*job, "--output-dir", str(run)])
    gc.freeze()  # or each child's collector would copy the pages that it walks


def outcome(run: Path) -> dict[str, object]:
    manifests = sorted(run.glob("checkpoints/*/manifest.json"))
    state = sorted(path for path in manifests[-1].parent.iterdir() if path.name.startswith(("state", "tensors")))
    entries = json.loads((run / "trainer_state.json").read_text())["log_history"]
    rows = [row.split(",") for row in (run / "training_log.csv").read_text().splitlines()]
    return {
        "weights": (run / "final/model.safetensors").read_bytes(),
        "files of final/": sorted(os.listdir(run / "final")),
        "state": [path.read_bytes() for path in state],
        "log": [{key: value for key, value in entry.items() if not key.startswith(READINGS)} for entry in entries],
        "table": [row[:3] + row[5:] for row in rows],
        "checkpoints": sorted(os.listdir(run / "checkpoints")),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cold-share", type=float, default=0.05, help="of the launches, those in a new interpreter")
    parser.add_argument("--folder", help="on the file system to try; default: the temporary one")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        folder, began = Path(name), time.monotonic()
        # Thread pools do not survive a fork.
        os.environ.update(ONWARD_CACHE=str(folder / "cache"), OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
        job = write_job(folder)
        run_uninterrupted(job, folder / "uninterrupted")
        cold_seconds, expected = time.monotonic() - began, outcome(folder / "uninterrupted")
        with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("fork")) as pool:
            started = []
            for number in range(arguments.jobs):
                share = len(range(number, arguments.kills, arguments.jobs))
                options = (f"{arguments.seed}-{number}", arguments.cold_share, cold_seconds)
                started.append(pool.submit(soak, job, folder / f"run-{number}", share, expected, *options))
            results = [future.result() for future in started]
    kills = sum((counts for counts, _ in results), Counter())
    runs = [faults for _, each in results for faults in each]
    print(f"{kills.total()} kills: " + ", ".join(f"{count} in {where}" for where, count in kills.most_common()))
    print(f"{runs.count([])} of {len(runs)} runs ended on the uninterrupted run's weights, state, logs and checkpoints")
    sys.exit(1 if any(runs) else 0)


if __name__ == "__main__":
    main()
