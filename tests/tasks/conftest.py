import pytest

from support import preferences, tiny


@pytest.fixture(scope="session")
def policy(tmp_path_factory):
    """It has dropout, which these tasks must turn off."""
    return tiny.write_model(tmp_path_factory.mktemp("policy"), attention_dropout=0.3, initializer_range=0.1)


@pytest.fixture(scope="session")
def other_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("other")
    return tiny.write_model(folder, seed=1, initializer_range=0.1, hidden_size=24, num_hidden_layers=3)


@pytest.fixture
def dpo(policy, tmp_path):
    """Two steps of plain SGD, each over all pairs in several micro-batches, so the second sees a moved model."""
    return preferences.SGD | {
        "task": "dpo",
        "model": policy,
        "data": tiny.write_rows(tmp_path / "pairs.jsonl", preferences.PAIRS),
        "output_dir": tmp_path / "run",
    }
