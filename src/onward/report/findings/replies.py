"""Findings about the replies that the model wrote on held-out rows. A low loss does not rule them out."""

from collections.abc import Iterator

from onward.report.findings.finding import Finding
from onward.report.parse.run_log import FINISHED, SHARES, Curve, RunLog
from onward.report.series import reply_curves
from onward.report.wording import per_cent, place

UNFINISHED = "unfinished_replies"
WRONG = "wrong_replies"
_FEWEST_FINISHED = 0.9


def reply_findings(run: RunLog) -> Iterator[Finding]:
    for metric in run.reply_metrics:
        curves = reply_curves(run, metric)
        if len(curves) > 1:  # the overall figure would repeat a set's finding
            curves.pop("", None)
        for name, curve in curves.items():
            curve = curve.finite()
            if len(curve) and metric == FINISHED:
                yield from unfinished_replies(int(curve.steps[-1]), curve.values[-1], name)
            elif len(curve) and metric in SHARES:
                yield from _wrong_replies(run, curve, f"{metric} on {name}" if name else metric)


def unfinished_replies(step: int, finished: float, set_name: str = "") -> Iterator[Finding]:
    """A base model need not stop before it is trained."""
    if step and finished < _FEWEST_FINISHED:
        yield Finding(
            UNFINISHED,
            step,
            f"Replies do not stop: at step {step:,}, {per_cent(1 - finished)} of the held-out replies"
            f"{set_name and f' of {set_name}'} ran on to the limit of their length without a stop token. "
            "If the answers are that long, raise max_completion_length. If not, train for longer, and check with "
            "`onward data` that the end token is supervised.",
        )


def _wrong_replies(run: RunLog, curve: Curve, subject: str) -> Iterator[Finding]:
    first, last, step = curve.values[0], curve.values[-1], curve.steps[-1]
    if last < min(0.75 * first, first - 0.05):
        fall = f"from {per_cent(first)} at {place(run, curve.steps[0])} to {per_cent(last)} at {place(run, step)}"
        yield Finding(WRONG, step, f"The held-out replies got worse: {subject} fell {fall}.")
    elif last == 0 and run.status == "complete":
        yield Finding(WRONG, step, f"No held-out reply is right: {subject} is 0 at {place(run, step)}.")
