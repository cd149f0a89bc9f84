import pytest

from support import PROJECT, tiny

CODE = PROJECT / "tests/support/users_code.py"


@pytest.fixture(scope="session")
def coded_job(tiny_model, tmp_path_factory):
    """With a loss and a callback. Its score is best at step 2, so it stops early at step 4 of 8."""
    rows = [row | {"weight": 0.5 + number % 3} for number, row in enumerate(tiny.sum_rows(22))]
    return {
        "model": tiny_model,
        "data": tiny.write_rows(tmp_path_factory.mktemp("weighted") / "sums.jsonl", rows),
        "eval_fraction": 0.1,
        "batch_size": 10,
        "max_steps": 8,
        "eval_steps": 1,
        "logging_steps": 3,
        "learning_rate": 1e-2,
        "precision": "fp32",
        "device": "cpu",
        "micro_batch_tokens": 80,
        "loss_fn": f"{CODE}:focal",
        "callbacks": f"{CODE}:Watcher",
        "metric_for_best_model": "score",
        "greater_is_better": True,
        "early_stopping_patience": 2,
        "load_best_model_at_end": True,
    }
