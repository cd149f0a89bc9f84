"""Kills `onward train` at random instants, and checks that every run ends on the uninterrupted run's bits.

    python benchmarks/soak.py --kills 200

Most starts are forked from a server that has imported torch, so that the time goes into training and saving.
Saves, prunes and the export are short, so a share of the kills is aimed: it comes a random instant after one begins.
"""

import argparse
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
from pathlib import Path

PHASES = ("start-up", "training", "save", "prune", "export", "leaving")
AIMS = {"anywhere": 5, "training": 5, "save": 4, "prune": 3, "export": 3}
PRELOADED = ["torch._dynamo", "onward.cli.main", "onward.launch.job", "transformers.models.llama.modeling_llama"]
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
    words += " --fast-path false --eval-fraction 0.1 --save-steps 2 --save-total-limit 1 --keep-steps 5"
    return ["train", "--model", str(folder / "model"), "--data", str(folder / "rows.jsonl"), *words.split()]


def forked_start(arguments: list[str], output: Path, phase, seconds) -> None:
    """The real command, with notes in shared memory of where it is and of how long each phase took."""
    from onward.cli.main import main
    from onward.core import saver
    from onward.launch import job
    from onward.trainer.trainer import Trainer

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
    note(saver.Saver, "save", "save")
    note(saver, "prune", "prune")
    note(job, "write_model", "export", after="leaving")
    os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    main(arguments)


class Soak:
    def __init__(self, folder: Path, seed: int, cold_share: float) -> None:
        self.job, self.output = write_job(folder), folder / "output.txt"
        self.random, self.cold_share = random.Random(seed), cold_share
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload([*PRELOADED, "matplotlib.figure"])
        self.phase = self.context.RawValue("i", 0)
        self.seconds = self.context.RawArray("d", len(PHASES))
        self.until_training = self.cold_seconds = 0.0
        self.kills: Counter[str] = Counter()

    def fork(self, run: Path):
        self.phase.value = 0
        arguments = ([*self.job, "--output-dir", str(run)], self.output, self.phase, self.seconds)
        process = self.context.Process(target=forked_start, args=arguments)
        process.start()
        return process

    def cold(self, run: Path, kill_after: float | None) -> int:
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
                time.sleep(0.0002)
            if not kill:
                self.until_training = time.monotonic() - began
            span = self.seconds[PHASES.index("training" if aim == "anywhere" else aim)]
            process.join(self.random.uniform(0, span + self.until_training * (aim == "anywhere")) if kill else None)
            process.kill()
            process.join()
            code, where = process.exitcode, PHASES[self.phase.value]
        if code == -signal.SIGKILL:
            self.kills[where] += 1
        elif code != 0:
            sys.exit(f"A start exited with {code}:\n{self.output.read_text()}")
        return code == 0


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
    parser.add_argument("--cold-share", type=float, default=0.05, help="of the starts, those in a new interpreter")
    parser.add_argument("--folder", help="on the file system to try; default: the temporary one")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        folder, began = Path(name), time.monotonic()
        os.environ["ONWARD_CACHE"] = str(folder / "cache")
        soak = Soak(folder, arguments.seed, arguments.cold_share)
        if soak.cold(folder / "uninterrupted", None):
            sys.exit(soak.output.read_text())
        soak.cold_seconds = time.monotonic() - began
        expected, runs, faults = outcome(folder / "uninterrupted"), 0, 0
        while soak.kills.total() < arguments.kills:
            # The first run is left alone, to time the phases.
            while not soak.start(folder / "run", kill=runs > 0 and soak.kills.total() < arguments.kills):
                pass
            actual, runs = outcome(folder / "run"), runs + 1
            if wrong := [key for key in expected if actual[key] != expected[key]]:
                faults += 1
                print(f"run {runs} differs in: {', '.join(wrong)}", flush=True)
            shutil.rmtree(folder / "run")
    print(f"{soak.kills.total()} kills: " + ", ".join(f"{count} in {where}" for where, count in soak.kills.items()))
    print(f"{runs - faults} of {runs} runs ended on the uninterrupted run's weights, state, logs and checkpoints")
    sys.exit(1 if faults else 0)


if __name__ == "__main__":
    main()
