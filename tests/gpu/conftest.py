import pytest


@pytest.hookimpl(trylast=True)
def pytest_runtest_logreport(report):
    """At once, since a part of `make check-gpu` that runs out of time never reaches pytest's summary."""
    if report.failed:
        print(f"\n{report.longreprtext}", flush=True)
