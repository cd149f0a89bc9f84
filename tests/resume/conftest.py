import pytest

from resume import loop
from support import tiny


@pytest.fixture(scope="session")
def uninterrupted(tmp_path_factory):
    """The folder of the default loop, run without a stop."""
    folder = tmp_path_factory.mktemp("uninterrupted")
    loop.train(folder)
    return folder


@pytest.fixture
def ends_the_same(uninterrupted):
    def check(folder, other=uninterrupted):
        assert tiny.last_state(folder) == tiny.last_state(other)
        assert tiny.history(folder) == tiny.history(other)
        rows = [(run / "training_log.csv").read_text().splitlines() for run in (folder, other)]
        assert [row.split(",")[:3] for row in rows[0]] == [row.split(",")[:3] for row in rows[1]]

    return check


@pytest.fixture
def no_report(monkeypatch):
    """Drawing the report takes longer than training a tiny model."""
    monkeypatch.setattr("onward.launch.results.write_report", lambda *arguments, **options: [])
