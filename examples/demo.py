"""Trains, stops half way, resumes, and shows a held-out reply before and after: demo.py chat, or demo.py offline.

The chat demo then goes on with DPO.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import torch
import transformers
import yaml
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer


def train(config: Path, *flags: str, expected_exit: int = 0) -> None:
    arguments = ["train", str(config), *flags]
    print(f"\n$ onward {' '.join(arguments)}", flush=True)
    code = subprocess.run([sys.executable, "-m", "onward", *arguments]).returncode
    if code != expected_exit:
        sys.exit(f"onward exited with {code}, not {expected_exit}.")


def reply(model, tokenizer, request: dict[str, str]) -> str:
    prompt = tokenizer.apply_chat_template([request], add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**prompt, max_new_tokens=60, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    return tokenizer.decode(output[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True).strip()


def fresh_run(config: Path) -> Path:
    run = Path(yaml.safe_load(config.read_text())["output_dir"])
    shutil.rmtree(run, ignore_errors=True)  # the demo's own folder, from an earlier showing
    return run


def main(name: str) -> None:
    config, dpo_config = Path("examples", f"{name}.yaml"), Path("examples", "dpo.yaml")
    settings, run = yaml.safe_load(config.read_text()), fresh_run(config)
    half_way = ("--stop-at-step", str(settings["max_steps"] // 2))
    train(config, *half_way, expected_exit=75)
    train(config, *half_way)
    if dpo_run := fresh_run(dpo_config) if name == "chat" else None:
        train(dpo_config)

    transformers.logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(run / "final")
    after = AutoModelForCausalLM.from_pretrained(run / "final", dtype=torch.float32)
    if settings.get("from_scratch"):
        before = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(run / "final"))
    else:
        before = AutoModelForCausalLM.from_pretrained(settings["model"], dtype=torch.float32)
    request, wanted = json.loads(Path(settings["eval_data"]).read_text().splitlines()[0])["messages"]
    print(f"\nHeld out: {request['content']}")
    print(f"Before:   {reply(before, tokenizer, request)!r}")
    print(f"After:    {reply(after, tokenizer, request)!r}")
    print(f"Wanted:   {wanted['content']!r}")
    if dpo_run:
        tuned = AutoModelForCausalLM.from_pretrained(dpo_run / "final", dtype=torch.float32)
        print(f"Then DPO: {reply(tuned, tokenizer, request)!r}, from pairs that prefer the table first")
    for folder in filter(None, (run, dpo_run)):
        print(f"The report is {folder / 'report.html'}.")


if __name__ == "__main__":
    main(sys.argv[1])
