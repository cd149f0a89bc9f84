"""onward's decoder beside transformers' batched `generate`, on the same questions and weights.

python benchmarks/generation.py gsm8k_test.jsonl --samples 1 --batch-sizes 16 32 64
"""

import argparse
import itertools
import json
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from onward.engine.environment import processor_name
from onward.generation.decoder import ModelDecoder
from onward.generation.interface import Request, Sampling
from onward.memory.allocator import using_allocator
from onward.models.mixed_precision import DTYPES


def with_onward(model, prompts, options, stop):
    sampling = Sampling(options.max_completion_length, float(options.samples > 1), stop_tokens=(stop,))
    requests = [Request(prompt, seed) for seed, prompt in enumerate(prompts)]
    return [reply.token_ids for reply in ModelDecoder(model, room=2**32).generate(requests, sampling)]


def with_transformers(model, prompts, options, stop, batch_size):
    """Sorted by length, which is the least padding that it can have."""
    settings = {"do_sample": True, "top_k": 0} if options.samples > 1 else {"do_sample": False}
    settings |= {"max_new_tokens": options.max_completion_length, "eos_token_id": stop, "pad_token_id": stop}
    replies = []
    for start in range(0, len(prompts), batch_size):
        batch = prompts[start : start + batch_size]
        length = max(map(len, batch))
        ids = torch.tensor([[stop] * (length - len(prompt)) + prompt for prompt in batch], device=model.device)
        mask = torch.tensor([[0] * (length - len(prompt)) + [1] * len(prompt) for prompt in batch], device=model.device)
        for row in model.generate(ids, attention_mask=mask, **settings)[:, length:].tolist():
            replies.append(row[: row.index(stop) + 1] if stop in row else row)
    return replies


def timed(name, work, *arguments):
    began = time.perf_counter()
    replies = work(*arguments)
    seconds, tokens = time.perf_counter() - began, sum(map(len, replies))
    print(f"{name}: {tokens:,} tokens in {seconds:.1f} s, {tokens / seconds:.1f} a second", flush=True)
    return replies, tokens / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="JSON Lines with a field named question")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--count", type=int, default=64)
    parser.add_argument("--samples", type=int, default=1, help="1 is greedy; more are drawn at temperature 1")
    parser.add_argument("--max-completion-length", type=int, default=128)
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="bf16")
    parser.add_argument("--batch-sizes", type=int, nargs="*", default=[16, 32, 64], help="of transformers")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=DTYPES[options.precision]).to(device)
    with options.questions.open(encoding="utf-8") as file:
        chats = [
            [{"role": "user", "content": json.loads(line)["question"]}]
            for line in itertools.islice(file, options.count)
        ]
    distinct = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    prompts = [prompt for prompt in sorted(distinct, key=len) for _ in range(options.samples)]
    print(
        torch.cuda.get_device_name() if device == "cuda" else f"{processor_name()}, {torch.get_num_threads()} threads"
    )

    arguments = model, prompts, options, tokenizer.eos_token_id
    with using_allocator("keep" if device == "cpu" else "system"):  # for both
        own, own_rate = timed("onward", with_onward, *arguments)
        peers = [timed(f"generate, {size} rows", with_transformers, *arguments, size) for size in options.batch_sizes]
    if peers:
        replies, rate = max(peers, key=lambda peer: peer[1])
        print(f"onward is {own_rate / rate:.2f} times as fast as the best.")
        if options.samples == 1:
            print(f"{sum(a == b for a, b in zip(own, replies, strict=True))} of {len(own)} replies are the same.")


if __name__ == "__main__":
    main()
