"""`batch_tokens` for rows that differ in length, and an entry's own `max_samples`."""

import json

import onward
from onward.recipe.inputs import load_inputs
from onward.settings.load import load_settings
from support import tiny


def rows(path, length, count):
    ids = [{"input_ids": [3 + number] * length} for number in range(count)]
    return str(tiny.write_rows(path, ids))


def test_it_is_divided_by_the_mean_length_of_the_examples_as_they_are_drawn(tiny_model, tmp_path):
    short, long = rows(tmp_path / "short.jsonl", 10, 30), rows(tmp_path / "long.jsonl", 50, 10)

    def batch_size(data, tokens=600):
        settings = load_settings(None, {"model": tiny_model, "data": data, "batch_tokens": tokens, "max_length": 64})
        return load_inputs(settings).settings.batch_size

    assert batch_size([short, long]) == 600 / 20
    assert batch_size([{"path": short, "weight": 1}, {"path": long, "weight": 3}]) == 600 / 40
    assert batch_size([{"path": short, "max_samples": 10}, long]) == 600 / 30
    assert batch_size([long], tokens=5) == 1


def test_the_run_is_that_of_its_batch_size_through_a_stop(job, tmp_path):
    by_tokens = job | {"batch_size": None, "batch_tokens": 150, "output_dir": tmp_path / "tokens"}
    assert onward.train(**by_tokens, stop_at_step=3).status == "stopped"
    assert onward.train(**by_tokens).status == "complete"
    size = json.loads((tmp_path / "tokens/run.json").read_text())["settings"]["batch_size"]
    assert 22 % size  # so an epoch ends in a short step
    onward.train(**job | {"batch_size": size, "output_dir": tmp_path / "examples"})
    assert tiny.losses(tmp_path / "tokens") == tiny.losses(tmp_path / "examples")
