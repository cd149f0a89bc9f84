import pytest
import torch
from transformers import AutoModelForCausalLM

import onward
from onward.recipe.inputs import load_inputs
from onward.settings.load import load_settings
from support import tiny
from support.users_code import focal

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_step_is_that_of_stock_transformers_with_the_same_loss(coded_job, odd_model, tmp_path, fast_path):
    job = {"model": odd_model, "data": coded_job["data"], "loss_fn": focal, "fast_path": fast_path}
    job |= {"optimizer": "sgd", "learning_rate": 1.0, "warmup_steps": 0, "max_grad_norm": 0, "max_steps": 1}
    job |= {"batch_size": 22, "micro_batch_tokens": 200, "precision": "fp32", "output_dir": tmp_path}
    result = onward.train(**job)

    model, summed, targets = AutoModelForCausalLM.from_pretrained(odd_model), 0, 0
    for number, example in enumerate(load_inputs(load_settings(None, job)).data.source):
        labels = torch.tensor(example.labels[1:])
        logprobs = model(torch.tensor(example.input_ids)[None]).logits[0, :-1].log_softmax(-1)
        summed += focal(logprobs[labels >= 0, labels[labels >= 0]], {"weight": 0.5 + number % 3})
        targets += int((labels >= 0).sum())
    (summed / targets).backward()
    assert result.loss == pytest.approx(summed.item() / targets, rel=1e-5)
    wanted = {name: (weight - weight.grad).detach() for name, weight in model.named_parameters()}
    torch.testing.assert_close(tiny.final_weights(tmp_path), wanted, rtol=0, atol=1e-5)


def test_an_edit_needs_allow_changes_and_a_stored_run_runs_nothing(cli, job, tmp_path):
    file, mark = tmp_path / "mine.py", tmp_path / "ran"
    file.write_text(f"open({str(mark)!r}, 'w').close()\ndef loss(logprobs, row):\n    return -logprobs.sum()\n")
    plain = tiny.flags(**job | {"max_steps": 2}, output_dir=tmp_path / "run")
    assert cli("train", *plain, "--loss-fn", f"{file}:loss", "--stop-at-step", 1).returncode == 75

    mark.unlink()
    assert cli("export", tmp_path / "run", "--to", tmp_path / "model").returncode == 0
    assert "loss_fn: was" in cli("train", *plain).stderr
    assert not mark.exists()

    file.write_text(file.read_text().replace("sum", "mean"))
    refused = cli("train", *plain, "--loss-fn", f"{file}:loss")
    assert refused.returncode == 2 and "--allow-changes loss_fn" in refused.stderr
    assert cli("train", *plain, "--loss-fn", f"{file}:loss", "--allow-changes", "loss_fn").returncode == 0


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda logprobs, row: -logprobs, "a tensor of shape"),
        (lambda logprobs, row: -logprobs.sum().item(), "no gradient"),
        (lambda logprobs, row: None, "returned NoneType"),
    ],
)
def test_a_result_that_is_no_loss_is_refused_with_its_place(job, tmp_path, function, message):
    with pytest.raises(onward.OnwardError, match=rf"{message}.*\n  defined at .*test_loss_fn.py, line"):
        onward.train(**job, loss_fn=function, output_dir=tmp_path / "run")
