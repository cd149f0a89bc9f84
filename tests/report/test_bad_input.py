import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from onward.report.parse import limits

ROWS = [(step, f"{3 / step:.4f}") for step in range(1, 16)]
CLEAN = {
    "table": "step,lr,loss\n" + "".join(f"{step},0.001,{loss}\n" for step, loss in ROWS),
    "printed": "".join(f"iter {step}: loss {loss}, time 12.50ms\n" for step, loss in ROWS),
    "json": "".join(f'{{"step": {step}, "loss": {loss}}}\n' for step, loss in ROWS),
}
SAVED_AGAIN = {
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "old mac": lambda text: text.replace("\n", "\r"),
    "title": lambda text: "Training loss\nExported on 1 May, by me\n\n" + text,
    "empty rows": lambda text: text.replace("\n", "\n\n,,\n"),
    "colour": lambda text: "".join(f"\x1b[1;32m{line}\x1b[0m\n" for line in text.splitlines()),
    "copied colour": lambda text: "".join(f"^[[32m{line}[0m\n" for line in text.splitlines()),
    "no last line end": str.rstrip,
    "hole": lambda text: text.replace("\n", "\n" + "\0" * 900, 3),
}


@pytest.mark.parametrize("kind", CLEAN)
@pytest.mark.parametrize("change", SAVED_AGAIN)
def test_a_log_that_was_saved_again_reads_the_same(write, report, kind, change):
    assert report(write(SAVED_AGAIN[change](CLEAN[kind]))) == report(write(CLEAN[kind]))


@pytest.mark.parametrize(("separator", "point"), [(";", ","), ("\t", "."), ("|", "."), ("  ", "."), (", ", ".")])
def test_other_separators(write, report, separator, point):
    assert report(write(CLEAN["table"].replace(",", separator).replace(".", point))) == report(write(CLEAN["table"]))


def test_points_between_thousands(read):
    assert read("step;loss\n500;2,5\n1.000;2,125\n1.500;2\n").curve("loss").steps.tolist() == [500, 1000, 1500]
    assert read("step,loss\n1.000,2.5\n2.000,2.125\n").curve("loss").steps.tolist() == [1, 2]


def test_a_state_with_text_around_it(write, report):
    text = json.dumps({"global_step": 2, "max_steps": 9, "log_history": [{"loss": 1, "step": 2}]}, indent=1)
    assert report(write(f"My run\n```json\n{text}\n```\n")) == report(write(text))


@pytest.mark.parametrize("row", ["Total,,3", "Total,3,3", "mean,1.5,1.5", ",3,3"])
def test_a_row_of_totals_is_not_a_run(write, read, row):
    run = read(f"method,step,loss\na,1,2\na,2,1\n{row}\n")
    assert (run.name, len(run.curve("loss"))) == ("a", 2)
    assert "left out" in run.warnings[0]


@pytest.mark.parametrize("kind", CLEAN)
def test_a_last_line_cut_anywhere_never_gives_a_wrong_loss(read, kind):
    text = CLEAN[kind]
    for cut in range(2, len(text.splitlines()[-1]) + 1):
        loss = read(text[:-cut]).curve("loss")
        assert (len(loss), loss.values[-1]) == (14, 0.2143), text[:-cut][-40:]


def test_a_state_that_was_cut_off_keeps_its_whole_entries(read):
    text = json.dumps({"log_history": [{"loss": float(loss), "step": step} for step, loss in ROWS]}, indent=1)
    run = read(text[: text.rindex("15") + 1])
    assert (run.curve("loss").steps[-1], run.restarts) == (14, ())
    assert "cut off" in run.warnings[0]


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("step,loss\n1,2\n2,oops\n3,1\n", "'oops' in row 3"),
        ("step,loss\n1,2\n2,1,5,7\n3,1\n", "line 3"),
        ('{"step": 1, "loss": 2}\n{"step": 2, "lo\n{"step": 3, "loss": 1}\n', "line 2"),
    ],
)
def test_what_is_left_out_is_said(cli, write, text, warning):
    result = cli("report", write(text), "--json")
    assert json.loads(result.stdout)["runs"][0]["points"] == 2
    assert warning in result.stderr


@pytest.mark.parametrize(
    "content",
    [
        "",
        "Dear all,\nin steps 5 to 650 the last loss 0.96 was fine.\n",
        "name,age\nann,31\n",
        '{"text": "step 1 loss 2"}\n' * 5,
        {"hidden_size": 8},
        [1, 2, 3],
        "1\n2\n3\n4\n",
        bytes(range(256)) * 20,
    ],
)
def test_what_is_not_a_log_gets_the_list_of_formats(cli, write, content):
    result = cli("report", write(content), "--json")
    assert (result.returncode, result.stdout) == (2, "")
    assert "trainer_state.json" in result.stderr


def test_paths_that_give_nothing(cli, write, tmp_path):
    assert "does not exist" in cli("report", tmp_path / "*.csv").stderr
    assert "holds no training log" in cli("report", tmp_path).stderr
    log = write(CLEAN["table"])
    assert cli("report", log, "--html", log).returncode == 2
    assert cli("report", log, "--html", log / "page.html").returncode == 2
    assert log.read_text() == CLEAN["table"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("step 1 loss 2\n" + "9" * 2 * limits.LINE_CHARACTERS, "has a line of over"),
        ('{"log_history": ' + "[" * 100_000, "levels deep"),
        ("method,loss\n" + "".join(f"m{count},1\n" for count in range(limits.RUNS + 1)), "runs"),
        ('{"log_history": [{"step": 1 "loss": 2}]}', "line 1 column"),
    ],
    ids=["line", "nesting", "runs", "broken"],
)
def test_refusals_name_their_cause(cli, write, content, words):
    result = cli("report", write(content))
    assert result.returncode == 2
    assert words in result.stderr


def test_a_file_past_the_size_limit_is_refused(cli, write):
    path = write(CLEAN["table"])
    with path.open("r+b") as file:
        file.truncate(limits.FILE_BYTES + 1)
    assert "past the limit" in cli("report", path).stderr


@pytest.mark.parametrize(
    ("limit", "files", "words"),
    [
        ("LINES", [CLEAN["printed"]], "lines"),
        ("COLUMNS", ["step,loss,lr,epoch\n1,2,0.1,1\n"], "quantities"),
        ("FILES", [CLEAN["table"]] * 4, "files"),
        ("JSON_DOCUMENT_BYTES", ['{"log_history": []}'], "one JSON document"),
    ],
)
def test_every_other_limit_is_kept(cli, write, monkeypatch, tmp_path, limit, files, words):
    for count, content in enumerate(files):
        write(content, f"logs/{count}")
    assert cli("report", tmp_path / "logs").returncode == 0
    monkeypatch.setattr(limits, limit, 3)
    result = cli("report", tmp_path / "logs")
    assert result.returncode == 2
    assert words in result.stderr
    assert "past the limit" in result.stderr


KEYS = st.sampled_from(
    [
        "step",
        "epoch",
        "loss",
        "eval_loss",
        "lr",
        "total_tokens",
        "walltime",
        "gputime",
        "time",
        "memory",
        "accuracy",
        "total_steps",
        "method",
        "train_runtime",
        "grad_norm",
        "world_size",
        "timestamp",
        "step_flops",
        "split",
    ]
)
VALUES = st.one_of(st.integers(0, 5), st.floats(), st.integers(), st.none(), st.text(max_size=3), st.just({"a": []}))


@pytest.mark.filterwarnings("error")
@settings(max_examples=120, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    st.lists(KEYS, unique=True).flatmap(
        lambda keys: st.lists(st.fixed_dictionaries(dict.fromkeys(["loss", *keys], VALUES)), max_size=14)
    )
)
def test_any_history_is_reported(cli, write, tmp_path, history):
    result = cli("report", write({"log_history": history}), "--html", tmp_path / "page.html")
    assert result.returncode == 0
    assert "Points" in result.stdout
