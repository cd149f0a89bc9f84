"""Trains, stops half way, resumes, and shows a held-out reply before and after: demo.py chat, or demo.py offline."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import torch
import transformers
import yaml
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer


def train(config: Path, stop_at_step: int, expected_exit: int) -> None:
    arguments = ["train", str(config), "--stop-at-step", str(stop_at_step)]
    print(f"\n$ onward {' '.join(arguments)}", flush=True)
    code = subprocess.run([sys.executable, "-m", "onward", *arguments]).returncode
    if code != expected_exit:
        sys.exit(f"onward exited with {code}, not {expected_exit}.")


def reply(model, tokenizer, request: dict[str, str]) -> str:
    prompt = tokenizer.apply_chat_template([request], add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**prompt, max_new_tokens=60, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    return tokenizer.decode(output[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True).strip()


def main(name: str) -> None:
    config = Path("examples", f"{name}.yaml")
    settings = yaml.safe_load(config.read_text())
    run = Path(settings["output_dir"])
    shutil.rmtree(run, ignore_errors=True)  # the demo's own folder, from an earlier showing
    train(config, settings["max_steps"] // 2, expected_exit=75)
    train(config, settings["max_steps"] // 2, expected_exit=0)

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
    print(f"Wanted:   {wanted['content']!r}\n\nThe report is {run / 'report.html'}.")


if __name__ == "__main__":
    main(sys.argv[1])
