"""Generated replies in a report: their metrics, their alarms and the samples."""

import html
import json
import re

import pytest

from onward.logs.entry import LogEntry
from onward.logs.replies import LoggedReply, write_replies
from onward.report.parse.read import read_runs
from onward.train.progress import ProgressDisplay


@pytest.fixture
def replied(run_folder):
    """A run whose evaluations have these figures, by step. A reply's text names its step."""

    def save(evaluations, name="run", text="reply", **options):
        folder = run_folder(name, **options)
        state = json.loads((folder / "trainer_state.json").read_text())
        state["log_history"].pop(0)
        for step, figures in evaluations.items():
            state["log_history"].append({"step": step} | {f"eval_{key}": value for key, value in figures.items()})
            scores = {key: value for key, value in figures.items() if key in ("exact_match", "accuracy")}
            said = {"completion": f"{text} at {step}", "finished": figures["finished"] > 0.5, "scores": scores}
            write_replies(
                folder, step, [LoggedReply(prompt=f"ask {row}", answer=f"key {row}", **said) for row in range(9)]
            )
        (folder / "trainer_state.json").write_text(json.dumps(state))
        return folder

    return save


def figures(finished, exact_match, **others):
    return {"loss": 1.0, "finished": finished, "exact_match": exact_match, **others}


def alarms(run):
    return {finding["kind"]: finding["message"] for finding in run["findings"] if finding["alarm"]}


@pytest.mark.parametrize(
    ("first", "last", "status", "kinds"),
    [
        ((0, 0), (1, 0.9), "complete", set()),
        ((0, 0), (0, 0), "complete", {"unfinished_replies", "wrong_replies"}),
        ((1, 0), (0.5, 0), "running", {"unfinished_replies"}),
        ((1, 0.8), (0.95, 0.75), "complete", set()),
        ((1, 0.8), (1, 0.3), "running", {"wrong_replies"}),
        ((0, 0), None, "running", set()),
    ],
)
def test_the_last_evaluation_decides_the_alarms(replied, report, first, last, status, kinds):
    (run,) = report(replied({0: figures(*first)} | ({20: figures(*last)} if last else {}), status=status))
    assert set(alarms(run)) == kinds
    assert run["reply_metrics"] == dict(zip(("finished", "exact_match"), last or first, strict=True))
    assert "unchecked" not in run


def test_a_small_set_that_does_not_stop_is_named(replied, report):
    sets = {"chat_loss": 1, "chat_finished": 1, "code_loss": 1, "code_finished": 0.25}
    (run,) = report(replied({20: figures(0.95, 0.5, **sets)}))
    assert "75% of the held-out replies of code" in alarms(run)["unfinished_replies"]


def test_the_settings_name_the_metrics_where_the_replies_are_lost(replied, report):
    folder = replied({20: figures(0, 0.5, f1=3.0)}, settings={"eval_metrics": ["exact_match", "my.py:f1"]})
    (folder / "replies/step-20.jsonl").write_text('{"prompt": ')
    (run,) = report(folder)
    assert run["reply_metrics"] == {"exact_match": 0.5, "f1": 3, "finished": 0}
    assert (run["unchecked"], set(alarms(run))) == (["eval_f1"], {"unfinished_replies"})
    assert "step-20.jsonl is left out, since line 1" in run["warnings"][0]


def test_a_metric_named_accuracy_is_not_the_token_accuracy(replied, report):
    (run,) = report(replied({20: figures(1, 1, accuracy=0.25, mean_token_accuracy=0.75)}))
    assert (run["last_accuracy"], run["reply_metrics"]["accuracy"]) == (0.75, 0.25)


def test_another_trainer_s_eval_finished_has_no_meaning(write, report):
    (run,) = report(write({"log_history": [{"step": 5, "loss": 1.0, "eval_loss": 1.0, "eval_finished": 0.0}]}))
    assert (run["unchecked"], alarms(run)) == (["eval_finished"], {})


def test_replies_past_the_log_s_end_are_not_shown(replied):
    folder = replied({0: figures(0, 0), 10: figures(1, 1)})
    write_replies(folder, 30, [LoggedReply(prompt="", completion="", finished=True)])
    assert list(read_runs(folder)[0].replies) == [0, 10]


def test_the_page_and_the_terminal_show_answers_beside_the_first_and_last_replies(replied, cli, tmp_path):
    folder = replied({0: figures(0, 0), 10: figures(1, 0.5), 20: figures(1, 1)}, text="<b>\x1b[2J")
    shown = cli("report", folder, "--html", tmp_path / "page.html").stdout
    section = (tmp_path / "page.html").read_text().partition("Held-out replies")[2].partition("</section>")[0]
    header, first, *others = (
        [html.unescape(text) for text in re.findall(">([^<]+)", row)] for row in re.findall("<tr>.*", section)
    )
    assert header == ["Prompt", "Answer", "Before training", "After step 20"]
    before, after = r"<b>\x1b[2J at 0", r"<b>\x1b[2J at 20"
    assert first == ["ask 0", "key 0", before, "did not stop, exact_match 0", after, "exact_match 1"]
    assert len(others) == 5
    charts = [json.loads(chart) for chart in re.findall('application/json">(.*?)</script>', section)]
    assert [chart["traces"][0]["y"] for chart in charts] == [[0, 50, 100], [0, 100, 100]]
    assert f"Before training  {before}  (did not stop, exact_match 0)\n  After step 20    {after}" in shown
    assert re.search("exact_match +100%, from 0%", shown) and "No alarms" in shown


def test_training_warns_once_and_not_of_the_base_model(capsys):
    display = ProgressDisplay(30)
    for step in (0, 10, 20):
        display.observe(LogEntry({"step": step, "eval_finished": 0.0, "eval_f1": None}, step, step))
    assert re.findall(r"warning: Replies do not stop: at step (\d+)", capsys.readouterr().err) == ["10"]
