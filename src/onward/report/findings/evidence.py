"""What the optimizer's curves did where the loss went wrong."""

from collections.abc import Iterator

import numpy as np

from onward.report.parse.run_log import Curve, RunLog
from onward.report.wording import figure

_EARLIER, _NEAR = 20, 2  # entries


def evidence_at(run: RunLog, step: float) -> str:
    """Sentences to follow a finding's, each after a space."""
    norms, rates = run.curve("grad_norm").finite(), run.curve("learning_rate").finite()
    return "".join(f" {sentence}" for sentence in (*_gradient(norms, step), *_learning_rate(rates, step)))


def _gradient(norms: Curve, step: float) -> Iterator[str]:
    row = int(np.searchsorted(norms.steps, step))
    first = max(1, row - _NEAR)
    if len(near := norms.values[first : row + _NEAR + 1]):
        usual = np.median(norms.values[max(0, first - _EARLIER) : first])
        if near.max() / 3 > usual:
            yield f"Around then, the gradient norm rose from about {figure(usual)} to {figure(near.max())}."


def _learning_rate(rates: Curve, step: float) -> Iterator[str]:
    if not len(rates) or (peak := rates.values.max()) <= 0:
        return
    rate = np.interp(step, rates.steps, rates.values)
    if rate >= 0.8 * peak:
        yield f"The learning rate was at or near its peak of {figure(peak)}, so try a lower one."
    elif step < rates.steps[rates.values.argmax()]:
        yield f"The learning rate was still rising, at {figure(rate)}, so try a peak below that."
    else:
        yield f"The learning rate had fallen to {figure(rate)} from {figure(peak)}, so look at the data there too."
