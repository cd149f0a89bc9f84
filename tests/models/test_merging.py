"""A merge that goes layer by layer gives the bits of peft's merge of the whole model."""

import pytest
import torch
from safetensors.torch import load_file

import onward
from onward.models import merging
from onward.models.sharded_load import CannotStream, StreamedModel
from support import tiny

TIED = {"tie_word_embeddings": True}
CASES = {
    "tied head": ("llama", TIED, {"lora_target_modules": "lm_head,q_proj", "use_dora": True}),
    "whole embedding": ("llama", TIED, {"lora_modules_to_save": "embed_tokens"}),
    "added tokens": ("llama", TIED, {"added_tokens": [f"<new{number}>" for number in range(8)]}),
    "4 bits": ("gpt2", {"hidden_size": 64}, {"load_in_4bit": True}),
    "experts": ("mixtral", {"num_local_experts": 12}, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_merge_by_layers_is_the_merge_of_the_whole(job, cli, tmp_path, monkeypatch, no_report, case):
    model_type, config, settings = CASES[case]
    if settings.get("load_in_4bit"):
        pytest.importorskip("bitsandbytes")
    base = tiny.write_model(tmp_path / "base", model_type, **config)
    job |= {"model": base, "max_steps": 1, "warmup_steps": 0, "fast_path": False, "lora_rank": 2}
    onward.train(**job, **settings, output_dir=tmp_path / "run")

    def cannot_stream(*_):
        raise CannotStream("a test says so")

    for name, reader in (("layers", StreamedModel), ("whole", cannot_stream)):
        monkeypatch.setattr(merging, "StreamedModel", reader)
        result = cli("export", tmp_path / "run", "--to", tmp_path / name, "--merge")
        assert result.returncode == 0 and ("memory for the whole model" in result.stderr) == (name == "whole")
    layers, whole, source = (load_file(tmp_path / name / "model.safetensors") for name in ("layers", "whole", "base"))
    torch.testing.assert_close(layers, whole, rtol=0, atol=0)
    assert layers.keys() == source.keys() | ({"lm_head.weight"} if case in ("tied head", "whole embedding") else set())
    assert (tmp_path / "layers/config.json").read_text() == (tmp_path / "whole/config.json").read_text()
