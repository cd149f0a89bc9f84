"""How soon a job reaches its first step, and in how much memory, on a small corpus and on a large one.

    python benchmarks/large_corpus.py --megabytes 10 10000

Each launch is a fresh process with a new run of a tiny model. The first has a cold cache, and the figures of the later
ones are medians. The corpus is random tokens in llm.c's shards, or with `--format jsonl` random letters, whose first
launch tokenizes them. Everything is written under `--folder`, and deleted at the end.
"""

import argparse
import json
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

MODEL = Path(__file__).parents[1] / "examples/small-llama"
FILE_BYTES = 200 * 10**6
END, MEAN_DOCUMENT = 256, 1000


def write_corpus(folder, megabytes, ending):
    folder.mkdir()
    for number, start in enumerate(range(0, megabytes * 10**6, FILE_BYTES)):
        size, random = min(FILE_BYTES, megabytes * 10**6 - start), np.random.default_rng(number)
        with (folder / f"part_{number:04}.{ending}").open("wb") as file:
            if ending == "bin":
                tokens = random.integers(0, END, size // 2, dtype="<u2")
                tokens[random.integers(0, len(tokens), len(tokens) // MEAN_DOCUMENT)] = END
                np.array([20240520, 1, len(tokens), *[0] * 253], "<i4").tofile(file)
                tokens.tofile(file)
            else:
                for row in random.integers(ord("a"), ord("z"), (size // MEAN_DOCUMENT, MEAN_DOCUMENT), dtype=np.uint8):
                    file.write(json.dumps({"text": row.tobytes().decode()}).encode() + b"\n")


class FirstStep:
    def on_step_end(self, view):
        self.time = time.perf_counter()
        self.peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        view.finish()


def launch(data, output_dir, max_length):
    """The seconds to the end of the first step, with the imports, and the peak of resident memory by then in MiB."""
    began, first = time.perf_counter(), FirstStep()
    import onward

    onward.train(
        model=MODEL,
        from_scratch=True,
        tokenizer="bytes",
        data=data,
        eval_fraction=0.0001,
        eval_max_samples=1,
        max_length=max_length,
        batch_size=4,
        max_steps=1000,
        warmup_steps=0,
        compile=False,
        callbacks=[first],
        output_dir=output_dir,
    )
    return first.time - began, first.peak / 2**20


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[10, 10_000], help="the sizes of the corpus")
    parser.add_argument("--format", choices=["bin", "jsonl"], default="bin")
    parser.add_argument("--max-length", type=int, default=128, help="the shorter, the more examples a corpus has")
    parser.add_argument("--launches", type=int, default=3, help="after the first")
    parser.add_argument("--folder", type=Path, help="on a disk with room; by default the temporary folder")
    arguments = parser.parse_args()

    rows = []
    for megabytes in arguments.megabytes:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
            folder = Path(name)
            os.environ["ONWARD_CACHE"] = str(folder / "cache")
            # A child starts with its parent's peak of memory, so this process must stay small.
            in_fresh_process(write_corpus, folder / "corpus", megabytes, arguments.format)
            first, *later = (
                in_fresh_process(launch, folder / "corpus", folder / f"run-{number}", arguments.max_length)
                for number in range(1 + arguments.launches)
            )
        seconds, peak = map(statistics.median, zip(*later, strict=True))
        rows.append(f"| {megabytes:,} MB | {first[0]:.1f} s | {first[1]:,.0f} | {seconds:.1f} s | {peak:,.0f} |")
    print("| Corpus | First launch | Its peak MiB | Later launch | Its peak MiB |\n|---|---|---|---|---|")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
