"""The route of docs/serving.md from a run to llama.cpp's server. `make test-llama-cpp` fetches the programs."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import onward
from support import tiny

TOOLS = Path(os.environ.get("LLAMA_CPP_TOOLS", ".llama.cpp")).resolve()
ORDERS = Path(__file__).parents[2] / "examples" / "orders"
MOST_TOKENS = 40

pytestmark = pytest.mark.skipif(not (TOOLS / ".installed").exists(), reason="`make test-llama-cpp` runs it")


def ask(port, path, body=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        return json.load(connection.getresponse())


def is_ready(port):
    try:
        return ask(port, "/health").get("status") == "ok"
    except ConnectionError:
        return False


@contextlib.contextmanager
def serving(gguf):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [TOOLS / "env/bin/llama-server", "-m", gguf, "--jinja", "--host", "127.0.0.1", "--port", str(port)]
    with (
        gguf.with_suffix(".log").open("w") as log,
        subprocess.Popen([*command, "--threads", "1", "--ctx-size", "1024"], stdout=log, stderr=log) as server,
    ):
        try:
            tiny.wait_until(lambda: is_ready(port), server)
            yield port
        finally:
            server.terminate()


def test_a_merged_adapter_gives_the_same_replies_from_its_gguf_and_stops(cli, tmp_path, no_report):
    run, merged, gguf = tmp_path / "run", tmp_path / "merged", tmp_path / "model.gguf"
    lora = {"lora_rank": 8, "learning_rate": 1e-3, "batch_size": 4, "max_steps": 12, "compile": False}
    onward.train(model="HuggingFaceTB/SmolLM2-135M-Instruct", data=ORDERS / "train.jsonl", output_dir=run, **lora)
    assert cli("export", run, "--to", merged, "--merge").returncode == 0
    convert = [sys.executable, TOOLS / "source/convert_hf_to_gguf.py", merged, "--outfile", gguf, "--outtype", "f16"]
    subprocess.run(convert, check=True, env=os.environ | {"PYTHONPATH": str(TOOLS / "packages")})

    model, tokenizer = AutoModelForCausalLM.from_pretrained(merged), AutoTokenizer.from_pretrained(merged)
    chats = [json.loads(line)["messages"][:-1] for line in (ORDERS / "held_out.jsonl").read_text().splitlines()[:5]]
    with serving(gguf) as port, torch.no_grad():
        for chat in chats:
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
            length = prompt["input_ids"].shape[1]
            tokens = model.generate(**prompt, max_new_tokens=MOST_TOKENS, do_sample=False)[0, length:]
            answer = ask(port, "/v1/chat/completions", {"messages": chat, "temperature": 0, "max_tokens": MOST_TOKENS})
            [choice] = answer["choices"]
            assert answer["usage"]["prompt_tokens"] == length
            assert choice["message"]["content"] == tokenizer.decode(tokens, skip_special_tokens=True)
            assert choice["finish_reason"] == "stop"
            assert "item" in json.loads(choice["message"]["content"])  # the base answers in prose
