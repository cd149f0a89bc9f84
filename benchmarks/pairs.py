"""DPO in onward and in TRL's DPOTrainer: the same model and pairs, each trial in a process of its own.

    python benchmarks/pairs.py --data FILE                            # TRL at each micro-batch
    python benchmarks/pairs.py --data FILE --trl 4 --precision fp32   # at one, without bf16

The file has Alpaca rows with `chosen` and `rejected`. Seconds are those of the reference's scores and of the steps,
without loading and saving. A TRL contestant is a micro-batch in pairs, and ends in `p` to precompute its reference.
Peaks need 2 steps or more, since the optimizer's state does not exist during the first.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS_A_STEP = 16
LEARNING_RATE = 5e-6


def read_pairs(path: Path, count: int) -> list[dict]:
    """As chats, which both trainers write with the model's template."""
    pairs = []
    for row in json.loads(path.read_text()):
        if row["chosen"] != row["rejected"]:
            prompt = "\n\n".join(filter(None, [row["instruction"], row["input"]]))
            replies = {side: [{"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")}
            pairs.append({"prompt": [{"role": "user", "content": prompt}], **replies})
    if len(pairs) < count:
        sys.exit(f"{path} has {len(pairs)} pairs, and these steps need {count}.")
    return pairs[:count]


def now() -> float:
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


@contextlib.contextmanager
def timing(owner: object, name: str, seconds: list[float]):
    """Adds the duration of each call of that function to `seconds`."""
    function = getattr(owner, name)

    def timed(*arguments, **options):
        began = now()
        result = function(*arguments, **options)
        seconds.append(now() - began)
        return result

    setattr(owner, name, timed)
    yield
    setattr(owner, name, function)


def run_onward(model: str, pairs: list[dict], precision: str, folder: str) -> dict:
    import onward
    from onward.train import job

    scoring: list[float] = []
    with timing(job, "score_reference", scoring):
        onward.train(
            task="dpo",
            model=model,
            data=pairs,
            batch_size=PAIRS_A_STEP,
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            warmup_steps=0,
            precision=precision,
            output_dir=folder,
        )
    header, *_, last = (line.split(",") for line in Path(folder, "training_log.csv").read_text().splitlines())
    log = json.loads(Path(folder, "trainer_state.json").read_text())["log_history"]
    return {"seconds": sum(scoring) + float(last[header.index("walltime")]), "loss": [entry["loss"] for entry in log]}


def run_trl(model: str, pairs: list[dict], precision: str, folder: str, contestant: str) -> dict:
    import torch
    from datasets import Dataset, disable_caching
    from trl import DPOConfig, DPOTrainer

    disable_caching()  # or a later trial would find the reference's scores
    micro_batch, seconds = int(contestant.removesuffix("p")), []
    is_on_cpu = not torch.cuda.is_available()
    config = DPOConfig(
        output_dir=folder,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=PAIRS_A_STEP // micro_batch,
        precompute_ref_log_probs=contestant.endswith("p"),
        num_train_epochs=1,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        bf16=precision == "bf16",
        use_cpu=is_on_cpu,
        gradient_checkpointing=False,
        model_init_kwargs={"attn_implementation": "eager" if is_on_cpu and precision == "bf16" else "sdpa"},
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    with timing(DPOTrainer, "_precompute_ref_logps", seconds), timing(DPOTrainer, "train", seconds):
        trainer = DPOTrainer(model, args=config, train_dataset=Dataset.from_list(pairs))
        trainer.train()
    return {"seconds": sum(seconds), "loss": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]}


def work(options: argparse.Namespace) -> None:
    import torch

    pairs = read_pairs(options.data, options.steps * PAIRS_A_STEP)
    folder = str(options.folder / "run")
    if options.worker == "onward":
        result = run_onward(options.model, pairs, options.precision, folder)
    else:
        result = run_trl(options.model, pairs, options.precision, folder, options.worker)
    result["reserved"] = torch.cuda.max_memory_reserved() if torch.cuda.is_available() else 0
    (options.folder / "result.json").write_text(json.dumps(result))


def take_trial(contestant: str) -> dict:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, *sys.argv, "--worker", contestant, "--folder", folder]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=output, stderr=output).pid, 0)
        if status:
            output.seek(0)
            sys.exit(f"{contestant} failed:\n{output.read()[-3000:]}")
        result = json.loads(Path(folder, "result.json").read_text())
    return result | {"peak": result["reserved"] or usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--turns", type=int, default=1, help="the contestants take turns, and so share the noise")
    parser.add_argument("--trl", default="2,4,4p,8", help="TRL's contestants, separated by commas")
    parser.add_argument("--precision", choices=("bf16", "fp32"), default="bf16")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options)

    trials: dict[str, list[dict]] = {name: [] for name in ("onward", *filter(None, options.trl.split(",")))}
    for name in [*trials] * options.turns:
        trials[name].append(take_trial(name))
        print(f"{name}: {trials[name][-1]['seconds']:.1f} s", file=sys.stderr)
    seconds = {name: statistics.median(one["seconds"] for one in own) for name, own in trials.items()}
    print("| Trainer | Seconds a step | Times onward's | Peak (GiB) | Mean loss |\n|---|---|---|---|---|")
    for name, own in trials.items():
        title = name if name == "onward" else f"TRL, micro-batches of {name.replace('p', ', precomputed')}"
        figures = (
            seconds[name] / options.steps,
            seconds[name] / seconds["onward"],
            max(t["peak"] for t in own) / 2**30,
        )
        print(f"| {title} | {' | '.join(f'{one:.2f}' for one in figures)} | {statistics.mean(own[0]['loss']):.3f} |")
    return None


if __name__ == "__main__":
    main()
