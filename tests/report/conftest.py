import json

import pytest

from onward.report.parse.read import read_runs


@pytest.fixture
def write(tmp_path):
    """Saves a log under a name that says nothing about its format."""

    def save(content, name="log"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str | bytes) else json.dumps(content, indent=1)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return save


@pytest.fixture
def read(write):
    def only_run(content, name="log"):
        (run,) = read_runs(write(content, name))
        return run

    return only_run


@pytest.fixture
def report(cli):
    def runs(*paths):
        result = cli("report", *paths, "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout, parse_constant=pytest.fail)["runs"]

    return runs


@pytest.fixture
def run_folder(write):
    """An onward run on two ranks, at 0.5 s and 100 tokens a step."""

    def save(name="run", steps=20, status="complete", promises=("exact",), settings=None, total=20):
        starts = [
            {"from_step": 10 * place, "to_step": 10 * place + 10, "promise": promise, "environment": {"ranks": 2}}
            for place, promise in enumerate(promises)
        ]
        record = {"format_version": 1, "status": status, "step": steps, "total_steps": total, "starts": starts}
        folder = write(record | {"settings": settings or {}}, f"{name}/run.json").parent
        if steps:
            history = [{"step": 0, "eval_loss": 5.0, "eval_accuracy": 0.1, "eval_gsm8k_loss": 6.0}]
            table = "training_steps,training_tokens,training_loss,walltime,gputime,learning_rate\n"
            for step in range(1, steps + 1):
                entry = {"step": step, "loss": 1 + 4 / step, "total_tokens": 100 * step, "grad_norm": 1 / step}
                history.append(entry | {"memory/max_allocated (GiB)": 0.5, "learning_rate": 1e-3})
                table += f"{step},{100 * step},{entry['loss']},{step / 2},{step},\n"
            write({"log_history": history, "global_step": steps, "max_steps": total}, f"{name}/trainer_state.json")
            write(table, f"{name}/training_log.csv")
        return folder

    return save
