import html
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from onward.errors import InputError
from onward.report.html.page import render_page, write_report
from onward.report.html.parts import AreaChart, BarChart, Line, LineChart, Section, Sentences, Table

MARKUP = "<script>alert(1)</script><img src=x>\x1b[2J\x07{{ 7 * 7 }}"
METHODS = "method,step,train_loss,val_accuracy,elapsed_train_s,peak_memory_mb,step_flops\n" + "".join(
    f"{method},{step},{1 / step},{step / 10},{step},50,1e9\n" for method in ("bp", "zo") for step in (1, 2, 3)
)


@pytest.fixture
def page(tmp_path):
    def of(*paths, **options):
        write_report(paths, tmp_path / "out" / "report.html", **options)
        assert [path.name for path in (tmp_path / "out").iterdir()] == ["report.html"]
        return without_library((tmp_path / "out" / "report.html").read_text())

    return of


def without_library(text):
    return text.partition('<script type="text/javascript">')[0]


def rendered(title, parts):
    return b"".join(render_page(title, [Section(title, parts)])).decode()


def figures(text):
    return [json.loads(found) for found in re.findall('type="application/json">(.*?)</script>', text)]


def titles(text):
    return [title.strip() for title in re.findall("<(?:h2|figcaption)>([^<]+)", text)]


def test_a_run_has_its_findings_first_and_then_its_charts(run_folder, page):
    text = page(run_folder())
    charts = ["Loss by step", "Training loss by tokens", "Evaluation loss", "Learning rate", "Gradient norm"]
    expected = ["Findings", *charts, "Throughput", "Memory"]
    assert [title for title in titles(text) if title in expected] == expected
    assert "gsm8k" in text
    assert not re.search(r"<link|src=|href=|url\(|@import", text)
    assert re.search("default-src 'none'; style-src 'unsafe-inline'; script-src( &#39;sha256-\\S+){2}>", text)


def test_a_run_with_no_entries_has_a_page(run_folder, page):
    assert titles(page(run_folder(steps=0, status="stopped"))) == ["Findings", "Summary"]


def test_several_runs_are_overlaid_with_what_differs(run_folder, page):
    text = page(*(run_folder(name, settings={"seed": 0, "optimizer": name}) for name in ("adamw", "muon")))
    assert titles(text)[:3] == ["Runs", "Findings", "Settings that the runs share"]
    differs, _, rest = text.partition("<main>")[2].partition("</table>")
    assert "optimizer" in differs and "Last loss" in differs
    assert "seed" not in differs and "<dt>seed</dt><dd>0</dd>" in rest
    names = [f"{run}, {kind}" for run in ("adamw", "muon") for kind in ("training", "held-out")]
    assert [trace["name"] for trace in figures(text)[0]["traces"]] == names


def test_one_chart_has_both_losses_and_the_resumes(run_folder, write, page):
    chart = figures(page(run_folder(promises=("exact", "exact"))))[0]
    assert [(trace["name"], trace["y"][-1]) for trace in chart["traces"]] == [("training", 1.2), ("held-out", 5)]
    assert [rules["x"] for rules in chart["rules"]] == [[10]]
    other = write("step,loss\n" + "".join(f"{step},{1 / step}\n" for step in (5, 10, 15, 20, 15, 20, 25)))
    assert [rules["x"] for rules in figures(page(other))[0]["rules"]] == [[15]]


def test_the_pages_of_other_records(write, page):
    assert {"Accuracy against time", "Accuracy against FLOPs", "Peak memory"} <= set(titles(page(write(METHODS))))
    traces = page(write("10.5\n30.5\n20.5\n", "a"), write("10.5\n50.5\n20.5\n", "b"))
    assert titles(traces).count("Live memory") == 1
    assert [mark["text"] for mark in figures(traces)[0]["marks"]] == ["peak 30.5 MiB", "peak 50.5 MiB"]
    assert "differs from step 6" in page(write("seed=1 scenario=omit_rng exact=false first_divergent_step=6\n"))


def test_a_caller_adds_sections_after_the_findings(run_folder, page):
    assert titles(page(run_folder(), sections=[Section("Mine", [Sentences(["Hello."])])]))[:2] == ["Findings", "Mine"]


def test_a_spike_survives_downsampling():
    values = np.ones(200_000)
    values[123_457] = 9
    (figure,) = figures(rendered("", [LineChart("", "", "", [Line("", np.arange(len(values)), values)])]))
    (trace,) = figure["traces"]
    assert len(trace["x"]) < 2100
    assert max(zip(trace["y"], trace["x"], strict=True)) == (9, 123_457)


def test_a_page_without_charts_has_no_script():
    assert "<script" not in rendered("", [Sentences(["Hello."]), BarChart("", "", {"a": 1})])


def test_text_stays_text_in_every_part():
    parts = [
        Sentences([MARKUP]),
        Table([MARKUP], [[MARKUP]], MARKUP),
        LineChart(MARKUP, MARKUP, MARKUP, [Line(MARKUP, [1], [1]), Line("empty", [], [])]),
        AreaChart(MARKUP, MARKUP, MARKUP, [1, 2], {MARKUP: [1, 2]}, MARKUP),
        AreaChart("empty", "", "", [], {}),
        BarChart(MARKUP, MARKUP, {MARKUP: 1, "none": float("nan")}),
    ]
    text = without_library(rendered(MARKUP, parts))
    assert not re.search("<script>|<img|\x1b|\x07", text)
    assert html.escape("<script>alert(1)</script>") in text


def test_the_terminal_has_figures_a_curve_and_inert_names(cli, run_folder):
    shown = cli("report", run_folder(settings={"run_name": f"[red]{MARKUP}\nNo"})).stdout
    assert shown.splitlines()[0].startswith(r"[red]<script>alert(1)</script><img src=x>\x1b[2J\x07{{ 7 * 7 }}\nNo")
    assert re.search(r"Last loss +1\.2\n", shown)
    assert " |^" in shown, "the first step is off the scale"


def test_a_report_imports_no_torch(run_folder, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "onward", "report", run_folder(), "--html", tmp_path / "p"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "jinja2" in imported
    assert not re.search(r"\| +(torch|transformers|matplotlib|tensorboard)\b", imported)


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_in_a_browser_the_charts_fit_a_phone_zoom_and_show_names_as_text(run_folder, page, write, tmp_path):
    name = '<a href="x">link</a> %{x}'
    page(run_folder(settings={"run_name": MARKUP + "x" * 90}), run_folder("b", settings={"run_name": name}))
    text = (tmp_path / "out" / "report.html").read_text()
    measure = """const inner = event.target.contentDocument, all = (query) => [...inner.querySelectorAll(query)];
        const { Plotly } = inner.defaultView, plot = all('.plot')[0];
        const drawn = all('path.js-line').filter((path) => path.getBoundingClientRect().width > 200).length;
        Plotly.Fx.hover(plot, [{ curveNumber: 2, pointNumber: 3 }]);
        document.title = JSON.stringify([
            drawn, inner.documentElement.scrollWidth - 380, all('main img, main a[href], svg a').length,
            all('.nsewdrag').length, all('.hovertext .name')[0].textContent])"""
    iframe = f'<iframe width="380" srcdoc="{html.escape(text)}" onload="{measure}"></iframe>'
    frame = write(f'<meta charset="utf-8">{iframe}', "frame.html")
    options = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--dump-dom"]
    command = ["chromium", *options, f"--user-data-dir={tmp_path / 'profile'}", frame.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    drawn, overflow, injected, zoomable, hovered = json.loads(html.unescape(re.search("<title>(.*?)</", shown)[1]))
    assert (zoomable, hovered) == (len(figures(text)), f"{name}, training")
    assert drawn >= 6
    assert overflow <= 0
    assert injected == 0


@pytest.mark.parametrize("content", ["<!doctype html>\n<title>My onward report</title>\n", "step,loss\n1,2\n"])
def test_a_file_that_onward_did_not_write_is_never_replaced(cli, write, tmp_path, content):
    write(METHODS, "logs/metrics.csv")
    mine = write(content, "logs/mine")
    (tmp_path / "link").symlink_to(mine)
    for target in (mine, tmp_path / "link"):
        result = cli("report", tmp_path / "logs", "--html", target)
        assert (result.returncode, "not a page that onward wrote" in result.stderr) == (2, True)
        with pytest.raises(InputError, match="not replaced"):
            write_report([tmp_path / "logs"], target)
    assert mine.read_text() == content


@pytest.mark.parametrize("removed", ["", '<meta name="generator" content="onward">\n'], ids=["marked", "older"])
def test_onward_s_own_page_is_replaced_with_what_a_kill_left(run_folder, page, write, removed):
    old = page(run_folder("old"))
    assert removed in old
    write(old.replace(removed, ""), "out/report.html")
    write("<!doctype", "out/.report.html.onward-partial")
    assert "<h1>new</h1>" in page(run_folder("new"))
