"""How fast the token cache is built, in how much memory, and how soon a second launch is ready.

    python benchmarks/token_cache.py --megabytes 100 1000

Each figure comes from a fresh process. The text is made up, with word frequencies that follow Zipf's law.
"""

import argparse
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

SAMPLE_MEGABYTES = 20
BATCH_SIZES = (256, 1000)


def documents(megabytes):
    """The same texts for every size, so that the sample is the start of the corpus."""
    random = np.random.default_rng(0)
    endings = ["a", "e", "i", "o", "u", "an", "er", "in", "on"]
    syllables = [first + ending for first in ["", *"bcdfghlmnprstw"] for ending in endings]
    words = np.array(["".join(random.choice(syllables, 1 + min(rank // 150, rank % 3))) for rank in range(50_000)])
    odds = np.cumsum(1 / np.arange(1, len(words) + 1))
    left = megabytes * 10**6
    while left > 0:
        drawn = words[np.searchsorted(odds, random.random(random.integers(50, 900)) * odds[-1])].tolist()
        text = "".join(" ".join(drawn[start : start + 14]) + ".\n" for start in range(0, len(drawn), 14))
        left -= len(text)
        yield text


def write_corpus(path, megabytes):
    with path.open("w", encoding="utf-8") as file:
        for text in documents(megabytes):
            file.write(text if path.suffix == ".txt" else json.dumps({"text": text}) + "\n")


def tokenizer_speed(name, megabytes):
    """Tokens a second of the tokenizer alone, on texts already in memory, at the better of two batch sizes."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    texts, speeds = list(documents(megabytes)), []
    for size in BATCH_SIZES:
        tokens, began = 0, time.perf_counter()
        for start in range(0, len(texts), size):
            batch = tokenizer(texts[start : start + size], add_special_tokens=False, return_attention_mask=False)
            tokens += sum(map(len, batch["input_ids"]))
        speeds.append(tokens / (time.perf_counter() - began))
    return max(speeds)


def start(name, path):
    """The tokens, the seconds that preparing them took, and the peak of resident memory in MiB."""
    from transformers import AutoTokenizer

    from onward.data.prepare import prepare_data
    from onward.settings.load import load_settings
    from onward.tasks import TASKS

    tokenizer = AutoTokenizer.from_pretrained(name)
    settings = load_settings(overrides={"model": name, "data": path, "max_length": 2048})
    began = time.perf_counter()
    data = prepare_data(settings, tokenizer, TASKS[settings.task].formats, vocab_size=len(tokenizer))
    seconds = time.perf_counter() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return data.counts.tokens, seconds, peak / 2**20


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000], help="the sizes of the text")
    parser.add_argument("--format", choices=["jsonl", "txt"], default="jsonl", help="many rows, or one long text")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    arguments = parser.parse_args()

    sample = min(SAMPLE_MEGABYTES, *arguments.megabytes)
    own_speed = in_fresh_process(tokenizer_speed, arguments.tokenizer, sample)
    print(f"The tokenizer alone, on {sample} MB and {os.cpu_count()} cores: {own_speed:,.0f} tokens/s\n")
    print("| Text | Tokens | Build | Tokens/s | Of the tokenizer's speed | Peak resident MiB | Second launch |")
    print("|---|---|---|---|---|---|---|")
    for megabytes in arguments.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["ONWARD_CACHE"] = folder
            path = Path(folder, f"corpus.{arguments.format}")
            write_corpus(path, megabytes)
            tokens, seconds, peak = in_fresh_process(start, arguments.tokenizer, path)
            _, again, _ = in_fresh_process(start, arguments.tokenizer, path)
        speed = tokens / seconds
        print(
            f"| {megabytes:,} MB | {tokens:,} | {seconds:.1f} s | {speed:,.0f} | {speed / own_speed:.0%} "
            f"| {peak:,.0f} | {again:.2f} s |",
            flush=True,
        )


if __name__ == "__main__":
    main()
