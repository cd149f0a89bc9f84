"""Predicted against measured peak resident memory, with memory to spare and under a tight budget.

    python benchmarks/memory_grid.py [--all-lengths] [--only TEXT] [-- more flags for onward train]

Each row is a real `onward train` process, from its imports to the export, on a random model. The peak is the
kernel's own count. Exits 1 if a prediction is more than 10% off, or a budget was passed.
"""

import argparse
import itertools
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from onward.data.tokenizer import byte_tokenizer
from onward.engine.environment import processor_name
from onward.models.loading import quiet_transformers
from onward.planner.plan import propose
from onward.recipe.inputs import load_inputs
from onward.settings.load import load_settings

ARCHITECTURES = {
    "llama": {"num_key_value_heads": 2, "tie_word_embeddings": True},
    "qwen3": {"num_key_value_heads": 2, "head_dim": 64, "tie_word_embeddings": False},
    "gpt2": {},
}
SIZES = {"small": (256, 4, 16384), "large": (512, 8, 32768)}  # width, blocks, vocabulary
LENGTHS = (256, 1024, 4096)
TOLERANCE = 0.1
MIB = 2**20

# getrusage would count what this process held when it started the child.
TRAIN_AND_REPORT = """
import atexit, sys
from onward.cli.main import main
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
main(["train", *sys.argv[1:]])
"""


def write_model(folder: Path, architecture: str, size: str) -> None:
    width, blocks, vocabulary = SIZES[size]
    config = AutoConfig.for_model(
        architecture,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=blocks,
        num_attention_heads=width // 64,
        vocab_size=vocabulary,
        max_position_embeddings=max(LENGTHS),
        bos_token_id=None,
        eos_token_id=256,
        **ARCHITECTURES[architecture],
    )
    with quiet_transformers():
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)


def train(settings: dict[str, object], more_flags: list[str]) -> tuple[dict, int]:
    """The run's plan, and its peak in bytes."""
    flags = [word for key, value in settings.items() for word in (f"--{key}", str(value))]
    with tempfile.TemporaryDirectory() as run:
        command = [sys.executable, "-c", TRAIN_AND_REPORT, *flags, *more_flags, "--output-dir", run]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(done.stderr)
        return json.loads(Path(run, "run.json").read_text())["plan"], int(done.stdout) * 1024


def tight_budget(settings: dict[str, object], more_flags: list[str], unconstrained: int) -> int:
    """A quarter of the way from the least that the job needs to what it takes when left alone."""
    more = dict(zip((flag[2:].replace("-", "_") for flag in more_flags[::2]), more_flags[1::2], strict=True))
    least = propose(load_inputs(load_settings(None, settings | more | {"memory_budget": "1MiB"})), 1).least
    return least + max(0, unconstrained - least) // 4


def report(name: str, plan: dict, measured: int, budget: int | None) -> bool:
    predicted, chosen = sum(plan["predicted"].values()), plan["rounding"]
    keys = ("micro_batch_tokens", "loss_chunk_tokens", "recomputed_blocks", "allocator")
    error = predicted / measured - 1
    sizes = (f"{size / MIB:,.0f}" if size else "" for size in (budget, predicted, measured))
    print("|", " | ".join([name, *(str(chosen[key]) for key in keys), *sizes, f"{error:+.1%}"]), "|", flush=True)
    return abs(error) <= TOLERANCE and measured <= plan["budget"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--all-lengths", action="store_true", help="every length for every job, not one in turn")
    parser.add_argument("--only", default="", help="the rows whose name holds this")
    parser.add_argument("flags", nargs="*", help="pairs of a flag and its value")
    options, passed = parser.parse_args(), []
    print(f"{processor_name()}, {torch.get_num_threads()} threads, torch {torch.__version__}; sizes in MiB\n")
    print(
        "| Job | Pass | Chunk | Recomputed | Allocator | Budget | Predicted | Measured | Error |\n" + "|---" * 9 + "|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        text = Path(scratch, "text.txt")
        text.write_text("".join(random.Random(0).choices("abcdefgh ", k=4 * max(LENGTHS) - 1)))  # and the end token
        for turn, (architecture, size, rank) in enumerate(itertools.product(ARCHITECTURES, SIZES, (0, 16))):
            for length in LENGTHS if options.all_lengths else [LENGTHS[turn % len(LENGTHS)]]:
                name = f"{architecture} {size}, {'LoRA' if rank else 'full'}, {length:,}"
                if options.only not in name:
                    continue
                if not (model := Path(scratch, f"{architecture}-{size}")).exists():
                    write_model(model, architecture, size)
                settings = {"model": model, "data": text, "max_length": length, "lora_rank": rank}
                settings |= {"batch_size": max(1, 1024 // length), "max_steps": 2}
                plan, measured = train(settings, options.flags)
                passed.append(report(name, plan, measured, None))
                budget = -(-tight_budget(settings, options.flags, measured) // MIB)
                plan, measured = train(settings | {"memory_budget": f"{budget}MiB"}, options.flags)
                passed.append(report(name, plan, measured, budget * MIB))
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main())
