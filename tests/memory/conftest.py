"""The independent answer: what torch's own profiler sees the allocator do."""

import itertools

import pytest
from torch.profiler import ProfilerActivity, profile


def _profiled_growth(work):
    """The most that memory rose above its level at the start. `work` must free nothing that it did not make."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


@pytest.fixture
def profiled_growth():
    return _profiled_growth
