import pytest

from support import tiny

# Nothing here divides by 2 or 3, so every shard is uneven.
ODD = {"vocab_size": 259, "hidden_size": 35, "intermediate_size": 47, "head_dim": 8, "tie_word_embeddings": True}


@pytest.fixture(scope="session")
def odd_model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("odd"), "mistral", **ODD)


@pytest.fixture(scope="session")
def odd_model_with_dropout(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("odd-dropout"), "mistral", **ODD, attention_dropout=0.1)


@pytest.fixture(scope="session")
def short_job(odd_model_with_dropout, tmp_path_factory):
    """4 steps over an epoch's end, with several passes a step on up to 3 ranks."""
    return {
        "model": odd_model_with_dropout,
        "data": tiny.write_rows(tmp_path_factory.mktemp("sums") / "sums.jsonl", tiny.sum_rows(25)),
        "batch_size": 10,
        "max_steps": 4,
        "logging_steps": 1,
        "learning_rate": 1e-2,
        "precision": "fp32",
        "device": "cpu",
        "compile": False,
        "micro_batch_tokens": 60,
    }
