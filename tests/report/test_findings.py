import numpy as np
import pytest

from onward.report.parse.run_log import Curve, RunLog
from onward.report.summary import summarise


def findings(**curves):
    run = RunLog(
        "run", "table", {key: Curve(np.arange(1.0, len(values) + 1), values) for key, values in curves.items()}
    )
    return [(finding.kind, finding.step) for finding in summarise([run])[0].findings]


def falling(count=400, noise=0.02, seed=0):
    return (2 + 3 * np.exp(-np.linspace(0, 6, count))) * np.random.default_rng(seed).lognormal(0, noise, count)


def smoothed(values):
    return np.convolve(values, np.ones(10) / 10, "valid")


def test_a_blow_up_in_the_first_steps_is_a_divergence_with_its_evidence():
    wild = np.random.default_rng(0).uniform(2e4, 2e5, 28)
    values = {"loss": [5.6, 5.6, *wild], "grad_norm": [4.6, 4.5, *wild / 300], "learning_rate": [0, *[30] * 29]}
    run = RunLog("run", "table", {key: Curve(np.arange(1.0, 31), np.array(own, float)) for key, own in values.items()})
    (found,) = summarise([run])[0].findings
    assert (found.kind, found.step) == ("divergence", 3)
    assert "gradient norm rose from about 4.6" in found.message and "peak of 30" in found.message


def test_a_gradient_that_died_is_found():
    loss, norms = np.array([5.63, 5.62, *[5.553] * 28]), np.array([4.0, 4.0, *[0.0] * 28])
    assert findings(loss=loss, grad_norm=norms) == [("no_learning", 3)]


HEALTHY = {
    "pretraining": lambda along, noise: (2.5 + 8 / (1 + 80 * along)) * (1 + 0.02 * noise),
    "fine-tuning on small batches": lambda along, noise: (1 + 0.4 * np.exp(-8 * along)) * np.exp(0.25 * noise),
    "slow but sure": lambda along, noise: 1.4 - 0.05 * along + 0.005 * noise,
    "a classifier near zero": lambda along, noise: (0.01 + np.exp(-10 * along)) * np.exp(0.8 * noise),
    "a drop at each epoch": lambda along, noise: 2 - 0.4 * np.floor(3.5 * along) + 0.05 * noise,
    "below zero": lambda along, noise: 1 - 3 * np.sqrt(along) + 0.1 * noise,
    "skewed": lambda along, noise: 1 + 2 * np.exp(-5 * along) + 0.06 * np.exp(0.5 * noise),
    "a running mean": lambda along, noise: smoothed(np.resize(noise, len(noise) + 9)) * 0.2 + 3 - np.sqrt(along),
}


@pytest.mark.parametrize("kind", HEALTHY)
@pytest.mark.parametrize("count", [8, 15, 40, 200, 3000])
def test_a_healthy_noisy_run_gets_no_alarm(kind, count):
    for seed in range(10):
        random = np.random.default_rng(seed)
        along = np.linspace(0, 1, count)
        speed = 1000 * random.lognormal(0, 0.15, count) * np.where(random.uniform(size=count) < 0.05, 0.2, 1)
        assert not findings(
            loss=HEALTHY[kind](along, random.normal(size=count)),
            eval_loss=falling(max(3, count // 10), 0.01, seed),
            tokens_per_second=speed,
            memory=np.maximum.accumulate(2**30 * random.uniform(0.9, 1, count)),
        ), seed


@pytest.mark.parametrize("seed", range(5))
class TestAlarms:
    def test_divergence(self, seed):
        loss = falling(seed=seed)
        loss[300:] += np.linspace(0, 6, 100)
        ((kind, step),) = findings(loss=loss)
        assert kind == "divergence"
        assert 300 <= step <= 315

    def test_a_loss_that_only_rises(self, seed):
        assert [kind for kind, _ in findings(loss=falling(30, seed=seed)[::-1])] == ["divergence"]

    @pytest.mark.parametrize(("count", "row"), [(30, 20), (400, 250), (400, 399), (20_000, 12_345)])
    def test_spike(self, seed, count, row):
        loss = falling(count, seed=seed)
        loss[row] *= 2
        assert findings(loss=loss) == [("spike", row + 1)]

    def test_no_learning(self, seed):
        assert findings(loss=np.random.default_rng(seed).normal(2.3, 0.05, 200)) == [("no_learning", 200)]

    def test_overfitting(self, seed):
        evaluated = 2 + (np.arange(400) / 100 - 1) ** 2 / 10
        assert findings(loss=falling(seed=seed), eval_loss=evaluated) == [("overfitting", 101)]

    def test_a_fall_in_throughput(self, seed):
        pace = np.random.default_rng(seed).normal(1, 0.03, 400) * np.where(np.arange(400) < 300, 1, 2)
        assert findings(loss=falling(seed=seed), seconds=pace.cumsum()) == [("throughput_drop", 301)]

    def test_growing_memory(self, seed):
        memory = 2**30 * (np.linspace(4, 6, 400) + np.random.default_rng(seed).normal(0, 0.05, 400))
        assert [kind for kind, _ in findings(loss=falling(seed=seed), memory=memory)] == ["memory_growth"]


def test_values_that_are_not_finite():
    loss = falling()
    loss[99] = np.inf
    assert findings(loss=loss) == [("non_finite", 100)]
    loss[200:] = np.nan
    assert findings(loss=loss) == [("divergence", 201), ("non_finite", 100)]
    assert findings(loss=falling(), skipped_steps=np.arange(400) // 300) == [("non_finite", 301)]


def test_a_quantity_of_any_name_that_is_not_finite(write, report):
    (run,) = report(write('{"step": 1, "loss": 1, "kl": 0.1}\n{"step": 2, "loss": NaN, "kl": NaN}\n'))
    assert run["last_loss"] is None
    assert "kl" in run["findings"][1]["message"]


@pytest.mark.parametrize("line", ["s:2 trl:-nan lr:0.1", "iter 2: loss inf, time 1ms", "{'step': 2, 'loss': 'nan'}"])
def test_a_printed_loss_that_is_not_finite(write, report, line):
    (run,) = report(write(line + "\n"))
    assert [(found["kind"], found["step"]) for found in run["findings"]] == [("non_finite", 2)]


def test_a_loss_of_zero_is_a_fault_unless_there_is_a_reward():
    assert findings(loss=np.zeros(50)) == [("no_learning", 50)]
    assert not findings(loss=np.zeros(50), reward=np.linspace(0, 1, 50))


def test_larger_batches_are_no_fall_in_throughput():
    pace = np.linspace(1, 4, 400).cumsum()
    assert not findings(loss=falling(), seconds=pace, tokens=1000 * pace)


def log_of(steps, loss=lambda step: 3 - step / 100, rate=lambda step: 1 - step / 200):
    return "".join(f"step {step} loss {loss(step):.4f} lr {rate(step):.4f}\n" for step in steps)


def restarts(run):
    return [found for found in run["findings"] if found["kind"] == "restart"]


def test_restarts_merge_and_the_last_record_counts(write, report):
    (run,) = report(write(log_of(range(1, 61), loss=lambda step: 3 - step / 99) + log_of(range(41, 61))))
    assert (run["points"], run["last_loss"]) == (60, 2.4)
    assert [(found["step"], found["alarm"]) for found in restarts(run)] == [(41, False)]


@pytest.mark.parametrize(
    ("change", "words"),
    [({"loss": lambda step: 4 - step / 100}, "loss jumps"), ({"rate": lambda step: 1.2 - step / 200}, "rate jumps")],
)
def test_a_jump_across_a_restart(write, report, change, words):
    (run,) = report(write(log_of(range(1, 61)) + log_of(range(41, 101), **change)))
    (found,) = restarts(run)
    assert found["alarm"]
    assert words in found["message"]


@pytest.mark.parametrize("lag", [0, 3])
def test_two_ranks_that_write_one_file_are_no_restart(write, report, lag):
    steps = [step for ahead in range(5, 60) for step in (ahead, ahead - lag)]
    assert not restarts(*report(write(log_of(steps))))
    assert [found["step"] for found in restarts(*report(write(log_of([*steps, *range(30, 70)]))))] == [30]


def test_a_clock_that_begins_again_is_a_restart_and_its_time_adds_up(write, report):
    (run,) = report(write("".join(f"step {step}/100 loss 1 elapsed {(step - 1) % 5 + 1}s\n" for step in range(1, 9))))
    assert ([found["step"] for found in restarts(run)], run["seconds"], run["seconds_left"]) == ([6], 8, 92)


@pytest.mark.parametrize(("total", "kinds"), [(35, []), (100, ["incomplete"])])
def test_a_run_is_unfinished_only_if_another_entry_was_due(write, report, total, kinds):
    (run,) = report(write("".join(f"step {step}/{total} loss {9 / step}\n" for step in (10, 20, 30))))
    assert [found["kind"] for found in run["findings"]] == kinds


HEAVY_TAILS = {
    "student": lambda along, random: 1 + 2 * np.exp(-5 * along) + 0.05 * random.standard_t(3, len(along)),
    "skewed": lambda along, random: 1 + 2 * np.exp(-5 * along) + 0.1 * random.lognormal(0, 1, len(along)),
    "rounded to zero": lambda along, random: (np.exp(-14 * along) * random.lognormal(0, 1.2, len(along))).round(3),
}


@pytest.mark.parametrize("kind", HEAVY_TAILS)
def test_heavy_tails_seldom_count_as_spikes(kind):
    runs = [HEAVY_TAILS[kind](np.linspace(0, 1, 3000), np.random.default_rng(seed)) for seed in range(20)]
    assert sum(bool(findings(loss=loss)) for loss in runs) <= 4


def test_the_worst_of_many_spikes_is_listed_first():
    loss = falling(2000)
    loss[200::200] *= 2
    loss[1900] *= 9
    found = findings(loss=loss)
    assert (len(found), found[0]) == (6, ("spike", 1901))


def test_a_loss_that_drops_to_zero_for_good_has_diverged():
    assert findings(loss=falling() * (np.arange(400) < 300)) == [("divergence", 301)]
    assert not findings(loss=np.exp(-np.arange(400) / 20).round(4))


def test_fp16_finding_its_scale_is_not_a_fault():
    early = np.arange(400) < 5
    assert findings(loss=falling(), grad_norm=np.where(early, np.nan, 1)) == [("loss_scale", 1)]
    assert findings(loss=falling(), skipped_steps=early * 1.0, loss_scale=np.full(400, 4096)) == [("loss_scale", 1)]
    assert findings(loss=falling(), skipped_steps=early * 1.0, loss_scale=np.ones(400)) == [("non_finite", 1)]
    assert findings(loss=falling(), grad_norm=np.where(early | early[::-1], np.nan, 1)) == [("non_finite", 1)]


@pytest.mark.parametrize("step", [12, 25])
def test_a_spike_s_message_gives_the_level_just_before_it(write, report, step):
    losses = {row: 20 if row == step else 2 + 8 * 0.5**row for row in range(1, 301)}
    (run,) = report(write("".join(f"step {row} loss {loss:.2f}\n" for row, loss in losses.items())))
    (found,) = run["findings"]
    level = float(found["message"].partition("from about ")[2].split()[0])
    assert (found["kind"], found["step"], level) == ("spike", step, pytest.approx(2, abs=0.02))
