"""`onward.Run` in a custom loop, on ranks that torchrun's variables describe."""

import pytest
import torch

from support import scenarios
from support.ranks import on_ranks


def weights(folder, name):
    return torch.load(folder / f"{name}.pt")


@pytest.mark.parametrize("sharded", [False, True], ids=["plain", "fully_shard"])
def test_three_ranks_train_as_plain_torch_does(tmp_path, sharded):
    """An epoch's last step has one example, so two ranks are idle in it."""
    on_ranks(3, scenarios.own_loop, tmp_path, sharded=sharded).expect(0)
    model, (inputs, targets) = scenarios.regression_model(0.0), scenarios.regression_data()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    for batch, wanted in 2 * list(zip(inputs.split(11), targets.split(11), strict=True)):
        torch.nn.functional.mse_loss(model(batch), wanted).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(weights(tmp_path, 6), model.state_dict(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("sharded", [False, True], ids=["plain", "fully_shard"])
def test_uneven_shards_come_back_as_they_were(tmp_path, sharded):
    """After saves at steps 10 and 20, the loaded weights are the live ones, and step 21 is the same."""
    options = {"sharded": sharded, "dropout": 0.2, "steps": 23, "save_steps": 10}
    on_ranks(2, scenarios.own_loop, tmp_path / "a", **options).expect(0)
    on_ranks(2, scenarios.own_loop, tmp_path / "b", **options, stop_at_step=20).expect(75)
    on_ranks(2, scenarios.own_loop, tmp_path / "b", **options, signal_at=(22, 1)).expect(75)
    torch.testing.assert_close(weights(tmp_path / "b", "loaded"), weights(tmp_path / "a", 20), rtol=0, atol=0)
    assert "1 micro-batch into the next" in on_ranks(2, scenarios.own_loop, tmp_path / "b", **options).expect(0).output
    for step in (21, 23):
        torch.testing.assert_close(weights(tmp_path / "b", step), weights(tmp_path / "a", step), rtol=0, atol=0)
