"""KTO against its formula on stock transformers, and against TRL."""

import pytest
import torch

import onward
from onward.engine.sampler import Sampler
from support import scenarios, tiny
from support.preferences import OF_TOKENS, PAIRS, REWARDS, SGD, assert_follows, assert_follows_trl, load, token_logprobs
from support.ranks import on_ranks

LABELS = [True, "bad", 1, "desirable", 0, False, "true"]
GOOD = [True, False, True, True, False, False, True]
ROWS = [
    {"prompt": PAIRS[n % 5]["prompt"], "completion": "fine" * (1 + n) if good else "no" * n, "label": label}
    for n, (label, good) in enumerate(zip(LABELS, GOOD, strict=True))
]


@pytest.mark.parametrize(("batch_size", "ranks"), [(3, 1), (5, 2)])
def test_the_updates_follow_the_formula_for_any_split(policy, tmp_path, no_report, batch_size, ranks):
    job = SGD | {"task": "kto", "model": policy, "data": tiny.write_rows(tmp_path / "rows.jsonl", ROWS)}
    job |= {"batch_size": batch_size, "max_steps": 3, "undesirable_weight": 0.2, "output_dir": tmp_path / "run"}
    if ranks == 1:
        assert onward.train(**job, stop_at_step=1).status == "stopped"  # the resumed weights are not the reference
        onward.train(**job)
    else:
        on_ranks(ranks, scenarios.train, job).expect(0)
    reference, order, edges, seen = load(policy).requires_grad_(False), Sampler((len(ROWS),), 42), [0], []

    def loss_of(model, _):
        def ratio(asked, answered):
            texts = ROWS[asked]["prompt"], ROWS[answered]["completion"]
            return (token_logprobs(model, *texts) - token_logprobs(reference, *texts)).sum()

        edges.append(order.step_end(edges[-1], batch_size))
        rows = order.draws(*edges[-2:])[1].tolist()
        mismatched = torch.stack(list(map(ratio, rows, rows[1:] + rows[:1])))
        kl = mismatched.mean().clamp(min=0).detach() * (len(rows) > 1)
        ratios, good = torch.stack(list(map(ratio, rows, rows))), torch.tensor([GOOD[row] for row in rows])
        seen.append({"kl": float(kl), "rewards/margins": 0.1 * (ratios[good].mean() - ratios[~good].mean()).item()})
        return torch.where(
            good, 1 - (0.1 * (ratios - kl)).sigmoid(), 0.2 * (1 - (0.1 * (kl - ratios)).sigmoid())
        ).mean()

    assert_follows(job, loss_of)
    assert max(figures["kl"] for figures in seen) > 0.01
    for entry, figures in zip(tiny.history(job["output_dir"]), seen, strict=True):
        for key, value in figures.items():
            assert entry.get(key, float("nan")) == pytest.approx(value, abs=1e-4, nan_ok=True)


def test_the_updates_and_the_metrics_are_trls(other_model, tmp_path, no_report):
    """In a step of two rows, the next row is also the one before, which TRL takes for the KL term."""
    rows = [ROWS[3] | {"label": True}, ROWS[1] | {"label": False}]
    job = SGD | {"task": "kto", "model": other_model, "data": rows, "batch_size": 2, "output_dir": tmp_path / "run"}
    onward.train(**job, undesirable_weight=0.7)
    assert tiny.history(job["output_dir"])[-1]["kl"] > 0.01
    assert_follows_trl(job, "trl.KTO", rows, ("kl", *REWARDS, *OF_TOKENS), undesirable_weight=0.7)
