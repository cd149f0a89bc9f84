import numpy as np
import pytest

from onward.report.lr_schedule import recover_schedule
from onward.report.parse.run_log import Curve
from onward.schedules import Schedule


def logged(schedule, every=1, until=None, lag=1, digits=17):
    steps = np.arange(every, (until or schedule.total_steps) + 1, every)
    return Curve(steps * 1.0, np.array([float(f"{schedule.learning_rate(step - lag):.{digits}g}") for step in steps]))


def assert_recovered(found, schedule, rel=1e-6):
    assert (found.kind, found.warmup_steps, found.total_steps) == (
        schedule.kind,
        schedule.warmup_steps,
        schedule.total_steps,
    )
    assert found.peak == pytest.approx(schedule.peak, rel=rel)
    if schedule.kind != "constant":
        assert found.min_ratio == pytest.approx(schedule.min_ratio, abs=rel)


@pytest.mark.parametrize("seed", range(32))
def test_every_schedule_that_onward_trains_with(seed):
    random = np.random.default_rng(seed)
    total, every = int(random.integers(200, 3000)), int(random.choice([1, 5, 7]))
    kind = ["cosine", "linear", "constant", "wsd"][seed % 4]
    warmup = int(random.choice([0, random.integers(every + 2, total // 5)]))
    schedule = Schedule(kind, random.uniform(1e-6, 1e-2), total, warmup, random.choice([0, 0.1]), total // 4)
    found = recover_schedule(logged(schedule, every), total)
    assert_recovered(found, schedule)
    assert found.decay_steps == (total // 4 if kind == "wsd" else None)


@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize("schedule", [Schedule("cosine", 3e-4, 2477, 73, 0.14), Schedule("linear", 3e-4, 2477, 73)])
def test_the_end_is_found_from_a_third_of_the_run(schedule, lag):
    assert_recovered(recover_schedule(logged(schedule, 10, 800, lag)), schedule)


def test_rates_that_were_rounded():
    schedule = Schedule("cosine", 6e-4, 5000, 700, 0.1)
    assert_recovered(recover_schedule(logged(schedule, 10, digits=4), 5000), schedule, rel=1e-3)


def test_a_log_that_goes_on_at_the_floor():
    schedule = Schedule("cosine", 6e-4, 500, 50, 0.1)
    assert_recovered(recover_schedule(logged(schedule, 5, until=800)), schedule)


STEPS = np.arange(1.0, 201)


@pytest.mark.parametrize(
    "rates",
    [
        STEPS * 1e-6,
        1e-3 * 0.5 ** (STEPS // 50),
        1e-3 * 0.98**STEPS,
        1e-3 / np.sqrt(STEPS),
        1e-3 * (1 + np.cos(np.pi * (STEPS % 50) / 50)),
        np.random.default_rng(0).uniform(size=200),
        STEPS * 0,
    ],
    ids=["warm-up only", "halving", "exponential", "inverse root", "restarts", "noise", "zero"],
)
def test_absent_where_nothing_fits(rates):
    assert recover_schedule(Curve(STEPS, rates), 200) is None


@pytest.mark.parametrize(("first", "stretch"), [(0, 0), (1, 0), (0, 1)], ids=["llm.c file", "llm.c screen", "nanoGPT"])
def test_a_warm_up_that_starts_above_zero(first, stretch):
    schedule = Schedule("cosine", 6e-4, 1000, 70, 0.1)
    rates = [6e-4 * (done + 1) / (70 + stretch) if done < 70 else schedule.learning_rate(done) for done in range(1000)]
    assert_recovered(recover_schedule(Curve(np.arange(1000.0) + first, np.array(rates))), schedule)


def test_rounded_rates_give_no_digits_of_chance():
    found = recover_schedule(logged(Schedule("cosine", 3e-4, 400, 50, 0.1), 10, digits=3), 400)
    assert (found.peak, found.min_ratio) == (3e-4, 0.1)
