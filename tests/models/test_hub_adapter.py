"""An adapter on the Hub, whose base is there too."""

import json
import shutil

import onward
from support import tiny


def test_a_resume_keeps_the_commits_of_an_adapter_and_of_its_base(hub, job, cli, tmp_path, no_report):
    job |= {"max_steps": 2, "lora_rank": 2, "fast_path": False, "eval_data": tiny.sum_rows(2, seed=1)}
    commit = hub.push("someone/base", job["model"])
    first = onward.train(**job | {"model": "someone/base"}, output_dir=tmp_path / "first")
    adapter = shutil.copytree(first.final_dir, tmp_path / "adapter")
    config = json.loads((adapter / "adapter_config.json").read_text()) | {"revision": None}  # as peft leaves it
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    hub.push("someone/adapter", adapter)

    second = job | {"model": "someone/adapter", "output_dir": tmp_path / "second"}
    onward.train(**second, stop_at_step=1)
    assert tiny.losses(tmp_path / "second", "eval_loss")[0] == first.eval_loss
    (adapter / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": 1}))
    hub.push("someone/adapter", adapter)
    hub.push("someone/base", tiny.write_model(tmp_path / "newer", seed=1))
    assert onward.train(**second).status == "complete"
    assert cli("export", tmp_path / "second", "--to", tmp_path / "out").returncode == 0
    written = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert (written["base_model_name_or_path"], written["revision"], written["lora_alpha"]) == (
        "someone/base",
        commit,
        4,
    )
