import gc
import itertools

import pytest
from torch.profiler import ProfilerActivity, profile


def _profiled_growth(work):
    """How far torch's own profiler saw memory rise. `work` must free nothing that it did not make."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


@pytest.fixture
def profiled_growth():
    return _profiled_growth


@pytest.fixture(autouse=True)
def only_this_tests_tensors():
    """Frozen objects are hidden from the tracer's search, which makes it quick as well."""
    gc.freeze()
    yield
    gc.unfreeze()
