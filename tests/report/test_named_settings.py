"""The settings in a report, of one run and of several."""

import json
import re

from onward.settings.load import load_settings


def stored(**given):
    settings = load_settings(None, {"model": "owner/base", "data": "rows.jsonl"} | given)
    return settings.resolved(512).model_dump(mode="json")


def test_only_what_differs_from_the_defaults_is_named(run_folder, report, cli):
    data = [{"path": "rows.jsonl", "weight": 2}, "more.csv"]
    spelt_out = {"seed": 42, "learning_rate": 2e-4, "batch_size": 16, "lora_alpha": 16}
    folder = run_folder(settings=stored(data=data, lora_rank=8, deterministic=False, output_dir="here", **spelt_out))
    record = json.loads((folder / "run.json").read_text())
    record["origins"] = {"defaulted": ["max_length"]}
    record["starts"][0]["environment"]["device"] = "cpu"
    (folder / "run.json").write_text(json.dumps(record))
    assert list(report(folder)[0]["changed_settings"]) == ["model", "data", "lora_rank", "deterministic"]
    assert [re.split("  +", line.strip()) for line in cli("report", folder).stdout.splitlines()[1:4]] == [
        ["Model", "owner/base"],
        ["Data", "rows.jsonl (weight 2.0), more.csv"],
        ["Changed settings", "lora_rank=8, deterministic=false"],
    ]


def test_settings_of_other_types_do_not_break_the_report(run_folder, report):
    settings = {"task": [], "lora_rank": "x", "learning_rate": 1, "max_length": {}, "data": 3, "width": 64}
    assert report(run_folder(settings=settings))[0]["changed_settings"] == settings


def test_several_runs_begin_with_what_differs_and_their_results(run_folder, write, cli):
    slow = run_folder("slow", settings=stored(learning_rate=0.001, seed=1, output_dir="slow"))
    fast = run_folder("fast", settings=stored(learning_rate=0.01, seed=1, output_dir="fast", max_samples=9))
    other = write("step,loss\n1,3\n2,2\n", "other.csv")
    table = cli("report", slow, fast, other).stdout.partition("\n\n")[0]
    rows = {row[0]: row[1:] for row in (re.split("  +", line) for line in table.splitlines())}
    absent = "\N{EN DASH}"
    assert list(rows.items())[:4] == [
        ("", ["slow", "fast", "other.csv"]),
        ("learning_rate", ["0.001", "0.01", absent]),
        ("max_samples", [absent, "9", absent]),
        ("Last loss", ["1.2", "1.2", "2"]),
    ]
