"""Wherever a loop is stopped, it ends on the bits of one that never was."""

import gc
import random
import signal
import time
import weakref

import pytest
import torch

import onward
from onward.checkpoint.safetensors_io import TensorReader
from support import loop, tiny
from support.processes import run_python


@pytest.mark.parametrize("seed", range(25))
def test_any_stops_under_any_split_end_on_the_same_bits(tmp_path, ends_the_same, seed):
    draw = random.Random(seed)
    batches = {
        "batch_size": draw.randint(1, 7),
        "micro_batch_size": draw.choice([None, 1, 2, 3]),
        "shuffle": draw.random() < 0.8,
        "count": draw.choice([None, lambda example: 1 + int(example[1] > 0)]),
        **draw.choice([{"steps": draw.randint(1, 9)}, {"steps": None, "epochs": draw.choice([1, 1.5, 2])}]),
    }
    job = {"size": draw.randint(1, 12), "batches": batches, "seed": seed, "logging_steps": draw.choice([1, 3, "epoch"])}
    expected, seen = [], []
    loop.train(tmp_path / "a", seen=expected, **job)
    stops = set(draw.sample(range(1, len(expected) + 1), min(3, len(expected))))
    job |= {"save_steps": draw.choice([0, 2, "epoch"]), "seen": seen}
    job["after_pass"] = lambda *_: len(seen) in stops and signal.raise_signal(signal.SIGUSR1)
    for done in sorted(stops):
        loop.stopped(tmp_path / "b", **job)
        assert len(seen) == done
    loop.train(tmp_path / "b", **job)
    assert seen == expected
    ends_the_same(tmp_path / "b", tmp_path / "a")


@pytest.mark.parametrize("step", [2, 3, 4])
def test_stops_around_an_epochs_end(tmp_path, ends_the_same, step):
    """The generators are restored at an epoch's end too. Ten examples make an epoch of three steps."""
    loop.stopped(tmp_path, stop_at_step=step)
    assert run_python(loop.__file__, tmp_path).returncode == 0
    ends_the_same(tmp_path)


@pytest.mark.parametrize("passes", [1, 2])
def test_adams_state_comes_back_with_and_without_gradients(tmp_path, passes):
    """The optimizer's state is whole, whether or not the weights hold gradients at the save."""
    held = {}

    def stop(run, micro, number):
        if (micro.step, number) == (4, passes):
            held.update(run._loop.registry.objects)
            signal.raise_signal(signal.SIGTERM)

    loop.stopped(tmp_path, after_pass=stop)
    assert all((weight.grad is not None) == (passes == 1) for weight in held["model"].parameters())
    with onward.Run(tmp_path) as run:
        model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Dropout(), torch.nn.Tanh(), torch.nn.Linear(5, 1))
        optimizer = torch.optim.AdamW(model.parameters())
        run.track(model=model, optimizer=optimizer)
    state = optimizer.state_dict()["state"]
    assert [set(values) for values in state.values()] == [{"step", "exp_avg", "exp_avg_sq"}] * 4
    torch.testing.assert_close(state, held["optimizer"].state_dict()["state"], atol=0, rtol=0)


def test_a_stop_within_the_second_epoch_keeps_its_shuffle(tmp_path):
    """A resume within a later epoch goes on in that epoch's order."""
    expected, seen, job = [], [], {"batches": {"steps": None, "epochs": 3}}
    loop.train(tmp_path / "a", seen=expected, **job)
    loop.stopped(tmp_path / "b", seen=seen, after_pass=loop.signal_at(5, 1), **job)
    loop.train(tmp_path / "b", seen=seen, **job)
    assert seen == expected
    ids = [index for _, indices, _ in seen for index in indices]
    epochs = [tuple(ids[start : start + 10]) for start in (0, 10, 20)]
    assert len(ids) == 30 and len(set(epochs)) == 3
    assert all(sorted(epoch) == list(range(10)) for epoch in epochs)


def test_later_epochs_lose_no_batches(tmp_path):
    """What a resume skips, it skips once."""
    epochs = []
    job = {"batches": {"batch_size": 1, "steps": None, "epochs": 3}}
    job["after_pass"] = lambda run, micro, number: epochs.append(micro.epoch)
    loop.stopped(tmp_path, stop_at_step=3, **job)
    loop.train(tmp_path, **job)
    assert epochs == [0] * 10 + [1] * 10 + [2] * 10
    assert tiny.record(tmp_path)["step"] == 30


def test_the_schedule_goes_on_in_warm_up_and_in_decay(tmp_path):
    """The schedule does not start again."""
    expected, seen = [], []
    loop.train(tmp_path / "a", seen=expected)
    for step in (2, 5):
        loop.stopped(tmp_path / "b", seen=seen, stop_at_step=step)
    loop.train(tmp_path / "b", seen=seen)
    assert seen == expected
    assert tiny.losses(tmp_path / "b", "learning_rate")[:4] == pytest.approx([0.005, 0.02, 0.035, 0.05])


@pytest.mark.parametrize("stops", [[3], [4], [5], [3, 4], [4, 5]])
def test_a_drop_of_the_learning_rate_comes_once_and_on_time(tmp_path, stops):
    """The schedule is not a step late."""
    job = {"schedule": lambda optimizer: torch.optim.lr_scheduler.MultiStepLR(optimizer, [4], gamma=0.5)}
    for step in stops:
        loop.stopped(tmp_path, stop_at_step=step, **job)
    loop.train(tmp_path, **job)
    assert tiny.losses(tmp_path, "learning_rate") == [0.05] * 4 + [0.025] * 4


def test_what_was_read_is_released_before_the_first_step(tmp_path, monkeypatch):
    """A resume holds no second copy of the state."""
    loop.stopped(tmp_path, after_pass=loop.signal_at(4, 1))
    read, loaded, alive = TensorReader.read, [], []

    def watched(self, file, key):
        loaded.append(weakref.ref(tensor := read(self, file, key)))
        alive.append(sum(reference() is not None for reference in loaded))
        return tensor

    def look(run, micro, number):
        alive.append(sum(reference() is not None for reference in loaded))

    monkeypatch.setattr(TensorReader, "read", watched)
    gc.disable()
    try:
        loop.train(tmp_path, after_pass=look)
    finally:
        gc.enable()
    assert len(loaded) >= 20 and max(alive) == 1 and alive[len(loaded)] == 0


def test_a_resume_loads_no_example_of_an_earlier_micro_batch(tmp_path, monkeypatch):
    job = {"size": 1000, "batches": {"steps": 51}}
    loop.stopped(tmp_path, after_pass=loop.signal_at(51, 1), **job)
    loaded, seen, load = [], [], loop.Noisy.__getitem__
    monkeypatch.setattr(loop.Noisy, "__getitem__", lambda self, index: loaded.append(index) or load(self, index))
    loop.train(tmp_path, seen=seen, **job)
    assert [tuple(loaded)] == [indices for _, indices, _ in seen]


def test_the_time_limit_stops_within_a_step_and_each_launch_gets_on(tmp_path, ends_the_same, monkeypatch):
    hours, now = [0], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: now() + 3600 * hours[0])
    job = {"time_limit": "3h50m", "save_minutes": 0, "after_pass": lambda *_: hours.insert(0, hours[0] + 1)}
    assert loop.stopped(tmp_path, **job).reason == "time_limit"
    assert tiny.checkpoint_names(tmp_path) == ["step-00000001.0001"]  # a fourth hour would not fit
    loop.stopped(tmp_path, time_limit="1s")
    assert tiny.checkpoint_names(tmp_path)[-1] == "step-00000002"
    loop.train(tmp_path)
    ends_the_same(tmp_path)


def test_saves_by_minutes(tmp_path, ends_the_same, monkeypatch):
    minutes, now = [0], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: now() + 60 * minutes[0])

    def a_minute_a_step(run, micro, number):
        minutes[0] += 10 * micro.last

    loop.train(tmp_path, save_minutes=29, save_total_limit=9, after_pass=a_minute_a_step)
    assert tiny.checkpoint_names(tmp_path) == [f"step-0000000{step}" for step in (3, 6, 8)]
    ends_the_same(tmp_path)


def test_another_split_is_not_bitwise_identical_and_repeats_no_example(tmp_path, capsys):
    expected, seen = [], []
    loop.train(tmp_path / "a", seen=expected)
    loop.stopped(tmp_path / "b", seen=seen, after_pass=loop.signal_at(2, 1))
    loop.train(tmp_path / "b", seen=seen, batches={"micro_batch_size": 3})
    examples = [[(step, index) for step, indices, _ in passes for index in indices] for passes in (seen, expected)]
    assert examples[0] == examples[1]
    assert "micro_batch_size: was 2, now 3" in capsys.readouterr().err
    assert [start["promise"] for start in tiny.record(tmp_path / "b")["starts"]] == ["exact", "weaker"]
