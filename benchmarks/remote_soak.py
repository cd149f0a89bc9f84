"""Kills `onward train` and deletes its folder, and checks that every run still ends on the uninterrupted run's bits.

    make minio && python benchmarks/remote_soak.py --kills 100

The mirror is in a MinIO server on loopback. Launches are forked from a process that has imported torch, and draw no
report. Each kill comes a random instant after one of the phases has begun.
"""

import argparse
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from soak import outcome, run_uninterrupted, write_job

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import object_store

# How often each is aimed at. Training and an upload overlap, and a kill counts for the later in this list.
AIMS = {"fetch": 2, "training": 4, "upload": 5, "commit": 3, "final upload": 2}
PHASES = list(AIMS)


def launch(arguments: list[str], output: Path, within, seconds) -> None:
    """The real command, with notes in shared memory of where it is and of how long each phase took."""
    from onward.cli.main import main
    from onward.remote.mirror import RemoteMirror
    from onward.remote.publisher import Publisher
    from onward.train.trainer import Trainer

    def note(owner: type, name: str, phase: int) -> None:
        original = getattr(owner, name)

        def noted(*positional, **named):
            began, within[phase] = time.monotonic(), True
            try:
                return original(*positional, **named)
            finally:
                seconds[phase], within[phase] = time.monotonic() - began, False

        setattr(owner, name, noted)

    owners = (RemoteMirror, Trainer, Publisher, Publisher, Publisher)
    for phase, place in enumerate(zip(owners, ("restore", "train", "_mirror", "_commit", "_end"), strict=True)):
        note(*place, phase)
    os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    os.dup2(2, 1)
    main(arguments)


class Soak:
    def __init__(self, job: list[str], folder: Path, seed: int) -> None:
        self.job, self.run, self.output = job, folder / "run", folder / "output.txt"
        self.random, self.context = random.Random(seed), multiprocessing.get_context("fork")
        self.seconds = self.context.RawArray("d", len(PHASES))
        self.kills: Counter[str] = Counter()
        self.resumes = 0

    def succeeds(self, arguments: list[str], *, kill: bool = False) -> bool:
        """On an empty machine. False if it was killed."""
        shutil.rmtree(self.run, ignore_errors=True)
        within = self.context.RawArray("b", len(PHASES))
        process = self.context.Process(target=launch, args=(arguments, self.output, within, self.seconds))
        process.start()
        aim = PHASES.index(self.random.choices(PHASES, list(AIMS.values()))[0])
        while kill and process.is_alive() and not within[aim]:
            time.sleep(0.001)
        process.join(self.random.uniform(0, self.seconds[aim]) if kill else None)
        process.kill()
        process.join()
        said = self.output.read_text()
        self.resumes += "Resuming from step" in said
        if process.exitcode not in (0, -signal.SIGKILL) or "damaged" in said or "not bitwise" in said:
            sys.exit(f"A launch exited with {process.exitcode}:\n{said}")
        if process.exitcode:
            self.kills[next((PHASES[n] for n in reversed(range(len(PHASES))) if within[n]), "elsewhere")] += 1
        return process.exitcode == 0

    def one_run(self, address: str, until_kills: int) -> dict[str, object]:
        """What an empty machine has once the run is complete."""
        command = [*self.job, "--output-dir", str(self.run), "--remote-dir", address]
        while not self.succeeds(command, kill=self.kills.total() < until_kills):
            pass
        timed = list(self.seconds)
        self.succeeds(["verify", address])
        self.succeeds(command)
        self.seconds[:] = timed
        return outcome(self.run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if not object_store.find_minio():
        sys.exit("Run `make minio` first.")
    with tempfile.TemporaryDirectory() as name, object_store.minio(Path(name, "minio")) as port:
        folder = Path(name)
        object_store.use_only(port)
        # Thread pools do not survive a fork.
        os.environ.update(ONWARD_CACHE=str(folder / "cache"), OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
        job = [*write_job(folder), "--load-best-model-at-end", "true", "--max-steps", "24"]
        run_uninterrupted(job, folder / "uninterrupted")
        expected, soak, runs = outcome(folder / "uninterrupted"), Soak(job, folder, arguments.seed), []
        del expected["checkpoints"]  # an empty machine fetches only those that it needs
        began = time.monotonic()
        while soak.kills.total() < arguments.kills:
            # The first run is left alone, to time the phases.
            actual = soak.one_run(f"s3://{object_store.BUCKET}/run-{len(runs)}", arguments.kills if runs else 0)
            runs.append([key for key in expected if actual[key] != expected[key]])
            print(f"{soak.kills.total()} of {arguments.kills} kills; differing: {runs[-1]}", file=sys.stderr)
    kills = ", ".join(f"{count} in {where}" for where, count in soak.kills.most_common())
    print(f"{soak.kills.total()} kills in {time.monotonic() - began:.0f} s, and {soak.resumes} resumes: {kills}")
    print(f"{runs.count([])} of {len(runs)} runs ended on the uninterrupted run's weights, state and logs")
    sys.exit(1 if any(runs) else 0)


if __name__ == "__main__":
    main()
