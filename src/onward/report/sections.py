"""Which sections the standard page has, for the runs at hand."""

from collections import Counter
from collections.abc import Iterator, Sequence

from onward.console import format_bytes
from onward.report.charts import Charts
from onward.report.facts import facts_of
from onward.report.html.parts import BarChart, Facts, PagePart, Paragraph, Section, Sentences, Table
from onward.report.parse.run_log import RunLog
from onward.report.summary import Summary
from onward.report.wording import PARTLY_CHECKED, unchecked_figures

_ABSENT = "\N{EN DASH}"
_MOST_OTHER_CHARTS = 24


def standard_sections(summaries: Sequence[Summary]) -> list[Section]:
    """Findings and figures, then the charts. A section with nothing to show is left out."""
    runs = [summary.run for summary in summaries]
    names = _distinct_names(runs)
    charts = Charts(runs, names)
    sections = [
        Section("Findings", [_findings(summaries, names)]),
        Section("Summary", [_figures(summaries, names)]),
        Section("What differs", list(_differences(runs, names))),
        Section("Loss", [*charts.loss(summaries), *charts.loss_by_tokens()]),
        Section("Evaluation", [*charts.evaluation_loss(), *charts.accuracy(), *charts.reward()]),
        Section("Accuracy for the cost", list(charts.accuracy_for_cost()) if len(runs) > 1 else []),
        Section("Optimizer", [*charts.learning_rate(), *charts.gradient_norm()]),
        Section("Throughput and memory", [*charts.throughput(), *charts.memory(), *_peaks(summaries, names)]),
        Section("Other metrics", _other_metrics(runs, charts)),
        Section("Memory trace", list(charts.traces())),
        Section("Resume audit", [_grid(run, name) for run, name in zip(runs, names, strict=True) if run.cases]),
    ]
    return [section for section in sections if section.parts]


def _distinct_names(runs: Sequence[RunLog]) -> list[str]:
    counts = Counter(run.name for run in runs)
    return [run.name if counts[run.name] == 1 else f"{run.name} ({place})" for place, run in enumerate(runs, 1)]


def _findings(summaries: Sequence[Summary], names: list[str]) -> Sentences:
    items = []
    for summary, name in zip(summaries, names, strict=True):
        lead = f"{name}: " if len(summaries) > 1 else ""
        for finding in summary.findings:
            items.append(
                Paragraph(lead + finding.message, "bad" if finding.alarm else "note", finding.kind.replace("_", " "))
            )
        if summary.run.unchecked:
            items.append(Paragraph(lead + unchecked_figures(summary.run.unchecked), "note", "unchecked"))
        items += [Paragraph(lead + warning, "note", "not read") for warning in summary.run.warnings]
    if not any(summary.has_alarms for summary in summaries):
        if all(summary.is_wholly_checked for summary in summaries):
            items.insert(0, Paragraph("Nothing in the log points to a fault.", "good", "no alarms"))
        else:
            items.insert(0, Paragraph(PARTLY_CHECKED, "note", "partly checked"))
    return Sentences(sorted(items, key=lambda item: item.tone == "note"))


def _other_metrics(runs: Sequence[RunLog], charts: Charts) -> list[PagePart]:
    """Those that went wrong come first, then those that change. The ones that get no chart are named."""
    interest: dict[str, tuple[bool, bool]] = {}
    for run in runs:
        for key in run.unchecked:
            curve = run.curve(key)
            finite = curve.finite().values
            changes = len(finite) > 1 and bool(finite.min() < finite.max())
            interest[key] = max(interest.get(key, (False, False)), (len(finite) < len(curve), changes))
    drawn: list[PagePart] = []
    rest = []
    for key in sorted(interest, key=interest.__getitem__, reverse=True):
        chart = next(charts.as_logged(key), None) if len(drawn) < _MOST_OTHER_CHARTS else None
        if chart:
            drawn.append(chart)
        else:
            rest.append(key)
    return [*drawn, Sentences([f"Not drawn: {', '.join(rest)}."])] if rest else drawn


def _figures(summaries: Sequence[Summary], names: list[str]) -> PagePart:
    facts = [facts_of(summary) for summary in summaries]
    if len(facts) == 1:
        return Facts(facts[0])
    return _side_by_side(names, facts, list(dict.fromkeys(label for known in facts for label in known)))


def _differences(runs: Sequence[RunLog], names: list[str]) -> Iterator[Table]:
    settings = {
        name: run.details for run, name in zip(runs, names, strict=True) if run.details and run.step_unit != "sample"
    }
    written = [{key: str(value) for key, value in details.items()} for details in settings.values()]
    keys = dict.fromkeys(key for known in written for key in known)
    if differing := [key for key in keys if len({known.get(key) for known in written}) > 1]:
        yield _side_by_side(list(settings), written, differing)


def _side_by_side(names: list[str], values: list[dict[str, str]], keys: list[str]) -> Table:
    """Whichever are fewer, runs or keys, go across the page."""
    grid = [
        ["", *keys],
        *([name, *(known.get(key, _ABSENT) for key in keys)] for name, known in zip(names, values, strict=True)),
    ]
    if len(names) <= max(len(keys) // 2, 2):
        grid = [list(column) for column in zip(*grid, strict=True)]
    return Table(grid[0], grid[1:])


def _peaks(summaries: Sequence[Summary], names: list[str]) -> Iterator[BarChart]:
    peaks = {
        name: summary.figures["peak_memory_bytes"]
        for summary, name in zip(summaries, names, strict=True)
        if "peak_memory_bytes" in summary.figures and summary.run.step_unit != "sample"
    }
    if len(peaks) > 1:
        yield BarChart("Peak memory", "allocated", peaks, format_bytes)


def _grid(run: RunLog, name: str) -> Table:
    seeds = list(dict.fromkeys(case.seed for case in run.cases))
    cells: dict[str, dict[str, Paragraph]] = {}
    for case in run.cases:
        row = cells.setdefault(case.scenario, {})
        where = "" if case.first_divergent_step is None else f" from step {case.first_divergent_step:,}"
        # Where a scenario was tried several times with one seed, a failure is what counts.
        if not case.exact or case.seed not in row:
            row[case.seed] = Paragraph("exact", "good") if case.exact else Paragraph(f"differs{where}", "bad")
    rows: list[list[str | Paragraph]] = [
        [scenario, *(row.get(seed, _ABSENT) for seed in seeds)] for scenario, row in cells.items()
    ]
    return Table(["Scenario", *(f"Seed {seed}" if seed else "Result" for seed in seeds)], rows, name)
