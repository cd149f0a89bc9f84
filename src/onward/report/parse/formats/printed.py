"""What trainers print: lines of names and numbers, such as `iter 5: loss 4.0, time 229ms` or a Python dictionary.

A log has few layouts once its digits are all made 0. Each is worked out once, and its lines are then only sliced.
"""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

from onward.report.parse.assemble import runs_from
from onward.report.parse.columns import LogRows
from onward.report.parse.formats.printed_figures import Figure, figures_in
from onward.report.parse.log_file import LogFile
from onward.report.parse.names import LABEL_FIELDS, TIME_FIELDS, field_of, is_measure
from onward.report.parse.run_log import RunLog

_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_LONGEST_LINE = 10_000  # a longer one is a dump of settings or of data
_FEWEST_BARE_LOSSES = 3  # fewer, with no step or epoch, may be prose
_NOT_A_METRIC = re.compile(r".*(\.py|\b(rank|cuda|node|pid|worker|line|version))|gpu|device", re.IGNORECASE)
_NOT_OF_STEPS = re.compile("sample|example|token|seen|correct", re.IGNORECASE)
_SHARE_OF_SAMPLES = re.compile(r" \( *0+%\)\]")  # PyTorch's examples print `[640/60000 (1%)]`
_PROGRESS_BAR = re.compile(r" \[00:")
_AFTER_AN_EPOCH = re.compile(r"\] ?\[ *|, +|\|")


@dataclass(frozen=True)
class _Layout:
    names: tuple[str, ...]
    cells: Callable[[str], Sequence[Any]]
    digits: Callable[[str], Any] | None  # those in the names, as of `pass@8`


def read(source: LogFile) -> list[RunLog]:
    rows, line = LogRows(source), 0
    layout_of = functools.lru_cache(maxsize=2**14)(_layout)
    for block in source.blocks():
        shapes = block.encode().translate(_ZEROS).decode()
        for text, shape in zip(block.split("\n"), shapes.split("\n"), strict=True):
            line += 1
            if len(shape) < _LONGEST_LINE and (layout := layout_of(shape)):
                names = _with_digits(layout.names, layout.digits(text)) if layout.digits else layout.names
                rows.add(line, names, layout.cells(text))
    return [run for run in runs_from(rows, "printed") if _is_a_log(run)]


@functools.lru_cache(maxsize=4096)
def _with_digits(names: tuple[str, ...], digits: Sequence[str]) -> tuple[str, ...]:
    rest = iter(digits)
    return tuple(re.sub("0", lambda _: next(rest, "0"), name) for name in names)


def _is_a_log(run: RunLog) -> bool:
    measures = [curve for key, curve in run.curves.items() if is_measure(key) and key not in run.unchecked]
    measured = max(map(len, measures), default=0)
    if run.step_unit == "record":
        return measured >= _FEWEST_BARE_LOSSES
    return measured > 0 or run.status == "complete"


def _layout(shape: str) -> _Layout | None:
    if "0" not in shape and "nan" not in shape.lower():
        return None
    figures = figures_in(shape)
    known = _known(figures)
    fields = {field_of(figure.name) for figure in known}
    measured = any(map(is_measure, fields))
    counted = _counter(shape, figures, known) if measured and "step" not in fields else []
    taken = {figure.cell.start for figure in (*known, *counted)}
    others = [
        replace(figure, name=figure.own_name)
        for figure in figures
        if figure.cell.start not in taken and _is_a_metric(figure, measured, bool(fields & {"step", "epoch"}))
    ]
    totals = [
        replace(figure, name="total steps", cell=figure.total)
        for figure in known
        if figure.total and field_of(figure.name) == "step"
    ]
    # Names that differ in their digits look alike here.
    kept: dict[tuple[str, int], Figure] = {}
    for figure in (*known, *totals, *counted, *others):
        kept.setdefault((figure.name, figure.cell.start if "0" in figure.name else 0), figure)
    names = tuple(name for name, _ in kept)
    if not set(names) - {"timestamp"}:
        return None
    cells = [figure.cell for figure in kept.values()]
    digits = [place for figure in kept.values() for place in figure.digits_in_name(shape)]
    sliced = itemgetter(*cells) if len(cells) > 1 else lambda text: [text[cells[0]]]
    return _Layout(names, sliced, itemgetter(*digits) if digits else None)


def _known(figures: list[Figure]) -> list[Figure]:
    found: dict[str, Figure] = {}
    usable = [figure for figure in figures if field_of(figure.name) not in (None, *LABEL_FIELDS)]
    for figure in usable:
        if not figure.after_a_word:
            found.setdefault(figure.name, figure)
    taken = set(map(field_of, found))
    for figure in usable:
        field = field_of(figure.name)
        # `data time` and `params norm` only end in a known name, and `the last loss 1` is prose.
        is_another = field in (*TIME_FIELDS, "grad_norm") or (is_measure(field) and not figure.is_labelled)
        if field not in taken and not is_another:
            found.setdefault(figure.name, figure)
    return list(found.values())


def _counter(shape: str, figures: list[Figure], known: list[Figure]) -> list[Figure]:
    """What may be the step on a line that names none, as in `10 | loss 2.1` or `Epoch [2][10/200] loss: 2.1`."""
    measures = [figure for figure in known if is_measure(field_of(figure.name))]
    counts = [
        figure
        for figure in figures
        if _may_count(figure, shape)
        and (figure.cell.start < measures[0].cell.start or _PROGRESS_BAR.match(shape, figure.end))
    ]
    if not counts:
        return []
    count = counts[-1]
    if len(counts) > 1 and shape.startswith("|Loss: ", counts[-2].end):
        count = counts.pop(-2)  # torchtune's `epoch|step|Loss: ` stands before a bar that counts within the epoch
        counts[-1] = count
    if count.total and all(str(field_of(figure.name)).startswith("eval_") for figure in measures):
        return []  # it counts the batches of an evaluation
    found = [replace(count, name="unnamed count")]
    if count.total:
        found.append(replace(count, name="unnamed total", cell=count.total))
    if len(counts) > 1 and _AFTER_AN_EPOCH.fullmatch(shape, counts[-2].end, count.cell.start):
        found.append(replace(counts[-2], name="epoch"))
    return found


def _may_count(figure: Figure, shape: str) -> bool:
    if not shape[figure.cell].isdigit() or figure.unit or _SHARE_OF_SAMPLES.match(shape, figure.end):
        return False
    if not figure.own_name:
        return shape[: figure.cell.start][-1:] in " \t[(|#"
    return bool(figure.total) and not field_of(figure.name) and not _NOT_OF_STEPS.search(figure.own_name)


def _is_a_metric(figure: Figure, beside_a_loss: bool, beside_a_step: bool) -> bool:
    """The further a line is from a record of training, the more a number has to look like a metric."""
    name = figure.own_name
    if not name or figure.kind in ("date", "duration") or _NOT_A_METRIC.fullmatch(name):
        return False
    if field_of(name) not in (None, "other_loss"):
        return False
    if beside_a_loss:
        return True
    if beside_a_step:
        return figure.is_labelled or figure.lead.lstrip().startswith("|")
    return figure.is_labelled and figure.kind != "whole"
