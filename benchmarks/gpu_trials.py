"""One trainer's trial for check_gpu.py: the same random model and the same short rows, in a process of its own."""

import argparse
import contextlib
import gc
import importlib.util
import itertools
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

if sys.argv[1:2] == ["unsloth"]:
    os.environ["UNSLOTH_COMPILE_LOCATION"] = f"{sys.argv[3]}/unsloth"  # or it writes its code into the clone
    import unsloth  # it patches transformers and TRL, and has to come before them

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, Trainer, TrainerCallback, TrainingArguments

from speed_jobs import LEARNING_RATE
from speed_peers import arranged, compile_blocks, now, padded, read_rows

# The shapes of Llama 3.2 1B and Llama 3.1 8B.
MODELS = {
    "1b": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "tie_word_embeddings": False},
}
SHARED_SHAPE = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
PEERS = ("trainer", "trainer_compiled", "trl", "liger", "unsloth")
LORA_RANKS = {"1b": 0, "8b": 16}
BATCH_SIZE = 32
WARM_STEPS = 4
# Like GSM8K's rows: the median length, the spread of its logarithm, and the share that is the prompt.
MEDIAN_TOKENS, SPREAD, PROMPT_SHARE = 180, 0.35, 0.45
LONGEST = 2048
BESIDE_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def report(choice: str, **figures: object) -> None:
    print(json.dumps({"choice": choice, **figures}), flush=True)


def half_dtype() -> torch.dtype:
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


class Stopwatch(TrainerCallback):
    """It waits for the device only at the ends of the first step, the warm-up and the trial, and reads nothing."""

    def __init__(self, steps: int) -> None:
        self.began, self.last_step, self.marks = now(), WARM_STEPS + steps, {}
        self.tokens: list[int] = []  # of each micro-batch that was collated, which may be ahead of training

    def mark(self, step: int, micro_batches: int) -> None:
        if step in (1, WARM_STEPS, self.last_step):
            self.marks[step] = now(), sum(self.tokens[:micro_batches])

    def on_step_end(self, args, state, control, **kwargs) -> None:
        self.mark(state.global_step, state.global_step * args.gradient_accumulation_steps)

    def figures(self) -> dict:
        (start, tokens_before), (end, tokens) = self.marks[WARM_STEPS], self.marks[self.last_step]
        return {
            "tokens_per_second": round((tokens - tokens_before) / (end - start)),
            "first_step_seconds": round(self.marks[1][0] - self.began, 1),
            "reserved_gib": round(torch.cuda.max_memory_reserved() / 2**30, 2),
        }


def attempt(choice: str, trial: Callable[[], dict]) -> float:
    """Reports a trial's figures, and gives its speed, or 0 if it does not fit."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    try:
        figures = trial()
    except torch.OutOfMemoryError:
        figures = {"does_not_fit": "out of memory"}
    report(choice, **figures)
    return figures.get("tokens_per_second", 0)


def write_model_and_rows(options: argparse.Namespace) -> dict:
    from onward.data.tokenizer import byte_tokenizer
    from onward.engine.environment import describe_environment

    tokenizer, generator = byte_tokenizer(), np.random.default_rng(0)
    shape = SHARED_SHAPE | MODELS[options.model] | ({"num_hidden_layers": options.layers} if options.layers else {})
    config = LlamaConfig(**shape, max_position_embeddings=8192, bos_token_id=None, eos_token_id=tokenizer.eos_token_id)
    with torch.device("cuda"):  # where random numbers take a second, not minutes
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(options.work / "model", max_shard_size="2GB")
    tokenizer.save_pretrained(options.work / "model")
    count = 2 * BATCH_SIZE * (WARM_STEPS + options.steps)  # packing may take more rows a step than the others
    with (options.work / "rows.jsonl").open("w") as file:
        for length in (MEDIAN_TOKENS * np.exp(SPREAD * generator.standard_normal(count))).astype(int):
            ids, prompt = generator.integers(300, config.vocab_size, length).tolist(), int(length * PROMPT_SHARE)
            print(json.dumps({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}), file=file)
    machine = describe_environment(torch.device("cuda"), 1)
    return {"parameters": model.num_parameters(), "layers": config.num_hidden_layers, "machine": machine}


def train_onward(options: argparse.Namespace, **changes: object) -> dict:
    """The first steps of a long run, so that the plan is a long run's and no checkpoint is written."""
    from onward.errors import InputError
    from onward.settings.load import load_settings
    from onward.train.job import open_job
    from onward.variables import with_variables

    settings = {
        "model": options.work / "model",
        "data": options.work / "rows.jsonl",
        "output_dir": options.work / f"onward-{time.monotonic_ns()}",
        "device": "cuda",
        "batch_size": BATCH_SIZE,
        "max_steps": 10_000,
        "learning_rate": LEARNING_RATE,
        "lora_rank": LORA_RANKS[options.model],
    }
    stopwatch = Stopwatch(options.steps)
    try:
        with (
            with_variables({"ONWARD_CACHE": str(options.work / "cache")}),
            open_job(load_settings(None, settings | changes), time.monotonic(), shows_progress=False) as job,
        ):
            for micro in job.trainer.loop.micro_batches():
                job.trainer.accumulate(micro)
                stopwatch.tokens.append(micro.batch.batch.tokens)
                if micro.last:
                    job.trainer.update(micro.step)
                    stopwatch.mark(micro.step, len(stopwatch.tokens))
                    if micro.step == stopwatch.last_step:
                        break
    except InputError as refusal:
        if "memory_budget" not in refusal.cause:
            raise
        return {"does_not_fit": str(refusal)}
    plan = {"plan": job.plan.to_json()["rounding"], "predicted_gib": round(job.plan.peak / 2**30, 2)}
    return stopwatch.figures() | plan


def load_model(options: argparse.Namespace, attention: str = "sdpa"):
    """fp32 weights under autocast, or frozen 16-bit ones with fp32 adapters: the precision that onward trains in."""
    from peft import LoraConfig, get_peft_model

    rank = LORA_RANKS[options.model]
    model = AutoModelForCausalLM.from_pretrained(
        options.work / "model",
        dtype=half_dtype() if rank else torch.float32,
        attn_implementation=attention,
        device_map={"": 0},
        use_cache=False,
        use_kernels=False,  # they would come from the Hub
    )
    adapters = LoraConfig(r=rank or 1, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    return get_peft_model(model, adapters) if rank else model


def arguments_for(options: argparse.Namespace, micro_batches: int, checkpointing: bool) -> dict:
    return {
        "output_dir": str(options.work / "peer"),
        "max_steps": WARM_STEPS + options.steps,
        "per_device_train_batch_size": BATCH_SIZE // micro_batches,
        "gradient_accumulation_steps": micro_batches,
        "gradient_checkpointing": checkpointing,
        "learning_rate": LEARNING_RATE,
        "optim": "adamw_torch_fused",
        "bf16": half_dtype() == torch.bfloat16,
        "fp16": half_dtype() == torch.float16,
        "logging_nan_inf_filter": False,  # it waits for the device at every micro-batch
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }


def without_mask(rows: list[dict]) -> dict[str, torch.Tensor]:
    """Causal attention never sees padding on the right, and without a mask SDPA takes its fastest kernel."""
    return {key: value for key, value in padded(rows).items() if key != "attention_mask"}


def make_trainer(options: argparse.Namespace, micro_batches: int, checkpointing: bool) -> Trainer:
    arguments = TrainingArguments(
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        use_liger_kernel=options.trainer == "liger",
        **arguments_for(options, micro_batches, checkpointing),
    )
    rows = arranged(read_rows(options.work / "rows.jsonl"), BATCH_SIZE // micro_batches, seed=0, grouped=True)
    model = load_model(options)
    if options.trainer == "trainer_compiled":
        compile_blocks(model)
    return Trainer(model, arguments, data_collator=without_mask, train_dataset=rows)


def make_trl(options: argparse.Namespace, micro_batches: int, checkpointing: bool) -> Trainer:
    """A micro-batch is one packed row."""
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    rows = read_rows(options.work / "rows.jsonl")
    length = round(np.mean([len(row["labels"]) for row in rows]) * BATCH_SIZE / micro_batches)
    arguments = arguments_for(options, micro_batches, checkpointing) | {"per_device_train_batch_size": 1}
    config = SFTConfig(packing=True, max_length=length, **arguments)
    model = load_model(options, "flash_attention_2" if importlib.util.find_spec("flash_attn") else "sdpa")
    tokenizer = AutoTokenizer.from_pretrained(options.work / "model")
    return SFTTrainer(model, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)


def make_unsloth(options: argparse.Namespace, micro_batches: int, checkpointing: bool) -> Trainer:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    rank, recomputing = LORA_RANKS[options.model], "unsloth" if checkpointing else False
    model, tokenizer = unsloth.FastLanguageModel.from_pretrained(
        str(options.work / "model"),
        max_seq_length=LONGEST,
        load_in_4bit=False,
        full_finetuning=not rank,
        use_gradient_checkpointing=recomputing,
    )
    if rank:
        model = unsloth.FastLanguageModel.get_peft_model(
            model, r=rank, lora_alpha=2 * rank, use_gradient_checkpointing=recomputing
        )
    config = SFTConfig(max_length=LONGEST, **arguments_for(options, micro_batches, checkpointing))
    rows = Dataset.from_list(read_rows(options.work / "rows.jsonl"))
    return SFTTrainer(model=model, args=config, train_dataset=rows, processing_class=tokenizer)


def train_peer(options: argparse.Namespace, micro_batches: int, checkpointing: bool) -> dict:
    stopwatch = Stopwatch(options.steps)
    make = {"trl": make_trl, "unsloth": make_unsloth}.get(options.trainer, make_trainer)
    trainer = make(options, micro_batches, checkpointing)
    collate = trainer.data_collator

    def counted(rows: list[dict]) -> dict:
        stopwatch.tokens.append(sum(len(row["input_ids"]) for row in rows))
        return collate(rows)

    trainer.data_collator = counted
    trainer.add_callback(stopwatch)
    # cuDNN builds a plan for each new length, and these all differ. Unsloth makes its own choices.
    with contextlib.nullcontext() if options.trainer == "unsloth" else sdpa_kernel(BESIDE_CUDNN):
        trainer.train()
    return stopwatch.figures()


def tune_peer(options: argparse.Namespace) -> None:
    """Ever smaller micro-batches, until one is slower than the one before. Recomputation only if nothing else fits."""
    best = 0.0
    for checkpointing, micro_batches in itertools.product((False, True), (1, 2, 4, 8)):
        if best and checkpointing and micro_batches == 1:
            return
        choice = f"micro-batches a step: {micro_batches}" + ", recomputed" * checkpointing
        speed = attempt(choice, lambda: train_peer(options, micro_batches, checkpointing))  # noqa: B023
        if speed < best:
            return
        best = speed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", choices=("model", "onward", "onward_not_deterministic", *PEERS))
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("work", type=Path, help="the folder in which `model` writes the model and the rows")
    parser.add_argument("--layers", type=int, default=0)
    parser.add_argument("--steps", type=int, default=16)
    options = parser.parse_args()
    if options.trainer in PEERS:  # or logits of ever other sizes would fragment its memory
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    if not torch.cuda.is_available():
        sys.exit("torch has no CUDA device here. `onward doctor` says why.")
    if options.trainer == "model":
        attempt(options.model, lambda: write_model_and_rows(options))
    elif options.trainer == "onward":
        attempt("default settings", lambda: train_onward(options))
    elif options.trainer == "onward_not_deterministic":
        attempt("deterministic: false", lambda: train_onward(options, deterministic=False))
    else:
        tune_peer(options)


if __name__ == "__main__":
    main()
