"""`onward.Run` with the models, optimizers and habits that people bring."""

import contextlib
import signal

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from transformers import TrainerState

import onward
from onward.engine.dataset_fingerprint import describe_dataset
from support import loop, tiny

POINTS = torch.linspace(-1, 1, 48).reshape(12, 4)
SCHEDULERS = torch.optim.lr_scheduler


class Awkward(nn.Module):
    """Tied, partly frozen and partly unused, with statistics and a buffer that appears in training."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused, self.norm = *(nn.Linear(4, 4) for _ in range(3)), nn.BatchNorm1d(4)
        self.second.weight = self.first.weight
        self.second.bias.requires_grad_(False)
        self.register_buffer("centre", None)

    def forward(self, inputs):
        self.centre = inputs.mean(0) if self.centre is None else self.centre.lerp(inputs.mean(0), 0.1)
        return self.second(nn.functional.dropout(self.norm(self.first(inputs - self.centre)), 0.2))


class Sparse(nn.Embedding):
    def __init__(self):
        super().__init__(9, 2, sparse=True)

    def forward(self, inputs):
        return super().forward((inputs * 4 + 4).long())


def fit(folder, make_model, make_optimizer, make_scheduler, stop=None):
    with contextlib.suppress(onward.Stopped), onward.Run(folder) as run:
        model = make_model()
        optimizer = make_optimizer(model.parameters())
        run.track(model=model, optimizer=optimizer)
        scheduler = make_scheduler(optimizer)  # its constructor sets the restored learning rates back
        run.track(scheduler=scheduler)
        batches = run.batches(POINTS, batch_size=6, micro_batch_size=3, steps=6)
        torch.rand(1)
        for micro in batches:
            if micro.first:
                optimizer.zero_grad()
            if micro.step == 2:
                model.requires_grad_(True)
            dtype = next(model.parameters()).dtype
            loss = model(micro.batch.to(dtype)).square().mean()
            (loss * micro.weight).backward()
            run.log(loss=loss)
            if micro.last:
                optimizer.step()
                scheduler.step(*[loss.item()] * isinstance(scheduler, SCHEDULERS.ReduceLROnPlateau))
            if (micro.step, micro.last) == stop:
                signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(
    "parts",
    [
        (Awkward, lambda p: torch.optim.SGD(p, 0.1, momentum=0.9), lambda o: SCHEDULERS.CyclicLR(o, 0.01, 0.1, 2)),
        (Awkward, torch.optim.NAdam, lambda o: SCHEDULERS.LambdaLR(o, lambda step: 1 / (1 + step))),
        (Awkward, torch.optim.Adafactor, lambda o: SCHEDULERS.ReduceLROnPlateau(o, patience=0)),
        (lambda: Awkward().bfloat16(), torch.optim.AdamW, lambda o: SCHEDULERS.OneCycleLR(o, 0.1, 9)),
        (lambda: Awkward().double(), torch.optim.ASGD, lambda o: SCHEDULERS.CosineAnnealingWarmRestarts(o, 2)),
        (Sparse, torch.optim.SparseAdam, lambda o: SCHEDULERS.ExponentialLR(o, 0.9)),
    ],
)
def test_models_optimizers_and_schedulers(tmp_path, ends_the_same, parts):
    fit(tmp_path / "a", *parts)
    for stop in ((3, False), (4, True), None):
        fit(tmp_path / "b", *parts, stop=stop)
    assert [start["from_step"] for start in tiny.record(tmp_path / "b")["starts"]] == [0, 2, 4]
    ends_the_same(tmp_path / "b", tmp_path / "a")


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


@pytest.mark.parametrize(
    ("objects", "words"),
    [
        ({"ema": Holder(lambda: 0)}, "Cannot store ema/value: it is a function"),
        ({"count": 3}, "Cannot track count"),
        ({"rng": Holder(1)}, "taken by onward"),
        ({"model": nn.LazyLinear(2)}, "lazy layers"),
    ],
)
def test_what_cannot_be_stored_is_an_error_at_track(tmp_path, objects, words):
    with pytest.raises(onward.InputError, match=words), onward.Run(tmp_path / "run") as run:
        run.track(**objects)
    assert not (tmp_path / "run").exists()


def test_what_the_first_step_makes_unstorable_is_an_error_right_after_it(tmp_path):
    average = Holder(None)
    with pytest.raises(onward.InputError, match="Cannot store average/value"), onward.Run(tmp_path) as run:
        run.track(average=average)
        for micro in run.batches(POINTS, batch_size=2):
            assert micro.step == 1
            average.value = object()


def test_generators_tensors_and_containers_are_restored_in_place(tmp_path):
    def drawn(folder, stop):
        held = {"torch": torch.Generator(), "numpy": np.random.default_rng(1), "total": torch.zeros(()), "seen": []}
        with contextlib.suppress(onward.Stopped), onward.Run(folder, stop_at_step=stop) as run:
            run.track(**held)
            for _ in run.batches(POINTS, batch_size=3):
                held["total"] += torch.rand((), generator=held["torch"]) + held["numpy"].random()
                held["seen"].append(held["total"].item())
        return held["seen"]

    assert len(drawn(tmp_path / "b", 2)) == 2
    assert drawn(tmp_path / "b", None) == drawn(tmp_path / "a", None)


class OddBuffers(nn.Linear):
    """Sparse, expanded, shared at first, and changing in type and size."""

    def __init__(self):
        super().__init__(4, 4)
        zero = torch.zeros(())
        odd = {"graph": torch.eye(4).to_sparse(), "ones": torch.ones(1).expand(4), "low": zero, "high": zero}
        for name, buffer in (odd | {"count": torch.tensor(0), "queue": torch.zeros(0)}).items():
            self.register_buffer(name, buffer)

    def forward(self, inputs):
        self.low, self.high, self.count = self.low - 0.1, self.high + 0.3, self.count + 0.25
        self.queue = torch.cat([self.queue, inputs[0]])
        shift = self.low + self.high + self.count + self.queue.mean()
        return super().forward((self.graph @ inputs.T).T * self.ones + shift)


def test_buffers_that_cannot_be_read_into_place(tmp_path, ends_the_same):
    parts = (OddBuffers, torch.optim.Adam, SCHEDULERS.ConstantLR)
    fit(tmp_path / "a", *parts)
    for stop in ((3, False), None):
        fit(tmp_path / "b", *parts, stop=stop)
    ends_the_same(tmp_path / "b", tmp_path / "a")


@pytest.mark.parametrize("tracks_optimizer", [True, False])
def test_weights_in_containers_stay_the_same_objects(tmp_path, tracks_optimizer):
    def fitted(folder, stop=None):
        with contextlib.suppress(onward.Stopped), onward.Run(folder) as run:
            weight, bias = torch.randn(4, requires_grad=True), nn.Parameter(torch.zeros(()))
            optimizer = torch.optim.SGD([weight, bias], 0.1, momentum=0.9 * tracks_optimizer)
            run.track(**{"optimizer": optimizer} if tracks_optimizer else {}, layers=[{"both": (weight, bias)}])
            for micro in run.batches(POINTS, batch_size=4, micro_batch_size=2):
                (micro.batch @ weight + bias).square().mean().backward()
                if micro.last:
                    optimizer.step()
                    optimizer.zero_grad()
                elif micro.step == stop:
                    signal.raise_signal(signal.SIGTERM)
        return weight.tolist(), bias.item()

    assert fitted(tmp_path / "b", stop=2) != fitted(tmp_path / "b") == fitted(tmp_path / "a")


def test_a_config_as_argparse_gives_it(tmp_path):
    config = {"clip": float("inf"), "root": tmp_path, "width": np.int64(3), "device": torch.device("cpu"), "seed": 5}
    loop.stopped(tmp_path, config=config, seed=np.int64(1), stop_at_step=2)
    with pytest.raises(onward.InputError, match="seed: was 5, now 6"):
        loop.train(tmp_path, config=config | {"seed": 6}, seed=1)
    loop.train(tmp_path, config=config, seed=1)


def test_weights_add_up_to_the_mean_over_targets_and_so_does_the_log(tmp_path):
    rows, weights = [1, 2, 3, 10], []
    with onward.Run(tmp_path) as run:
        for micro in run.batches(rows, batch_size=4, micro_batch_size=3, count=int, shuffle=False):
            weights.append(micro.weight)
            run.log(loss=1.0 if micro.first else 5.0, tokens=7)
    assert weights == [6 / 16, 10 / 16]
    (entry,) = TrainerState.load_from_json(tmp_path / "trainer_state.json").log_history
    assert (entry["step"], entry["loss"], entry["total_tokens"]) == (1, 3.5, 14)
    assert (tmp_path / "training_log.csv").read_text().splitlines()[1].startswith("1,14,3.5,")


def test_observing_changes_nothing(tmp_path, ends_the_same):
    def evaluate(run, micro, number):
        with run.observing():
            run._loop.registry.objects["model"].eval()
            loop.Noisy(3)[0]

    loop.train(tmp_path, after_pass=evaluate, save_steps=1)
    ends_the_same(tmp_path)


def test_evaluations_before_within_and_after_the_loop_are_logged_once(tmp_path):
    for stop in (True, False, False):
        with contextlib.suppress(onward.Stopped), onward.Run(tmp_path) as run:
            run.log(eval_loss=9)
            for micro in run.batches(POINTS, batch_size=4, micro_batch_size=2):
                if micro.step == 2 and micro.first:
                    run.log(eval_loss=5)
                    assert stop
                    signal.raise_signal(signal.SIGTERM)
            run.log(eval_loss=1)
    assert [(entry["step"], entry["eval_loss"]) for entry in tiny.history(tmp_path)] == [(0, 9), (2, 5), (3, 1)]


def test_finish_outlasts_a_stop_within_its_step(tmp_path):
    def finish(run, micro, number):
        if (micro.step, number) == (2, 1):
            run.finish()
            signal.raise_signal(signal.SIGTERM)

    loop.stopped(tmp_path, after_pass=finish)
    for _ in range(2):
        loop.train(tmp_path)
        assert (tiny.record(tmp_path)["status"], tiny.record(tmp_path)["step"]) == ("complete", 2)


@pytest.mark.parametrize("finishes", [True, False])
def test_a_break_saves_only_after_finish(tmp_path, capsys, finishes):
    with onward.Run(tmp_path) as run:
        for micro in run.batches(POINTS, batch_size=2):
            if micro.step == 3:
                finishes and run.finish()
                break
    assert tiny.checkpoint_names(tmp_path) == ["step-00000003"] * finishes
    assert ("left early" in capsys.readouterr().err) != finishes


def test_an_exception_saves_nothing(tmp_path, ends_the_same, cli):
    with pytest.raises(ZeroDivisionError):
        loop.train(tmp_path, save_steps=2, after_pass=lambda run, micro, number: 1 / (micro.step - 4))
    assert tiny.checkpoint_names(tmp_path) == ["step-00000002"]
    assert "failed, at step 2 of 8" in cli("status", tmp_path).stdout
    loop.train(tmp_path)
    ends_the_same(tmp_path)


@pytest.mark.parametrize(
    ("change", "key", "words"),
    [
        ({"shift": 1e-3}, "data", "data: was 10 examples"),
        ({"size": 11}, "data", "now 11 examples"),
        ({"batches": {"batch_size": 5}}, "batch_size", "batch_size: was 4, now 5"),
        ({"config": {"width": 2}}, "width", "width: was not set, now 2"),
    ],
)
def test_a_change_is_refused_until_it_is_allowed(tmp_path, change, key, words):
    loop.stopped(tmp_path, after_pass=loop.signal_at(2, 1))
    with pytest.raises(onward.InputError, match=words) as refusal:
        loop.train(tmp_path, **change)
    assert f'allow_changes="{key}"' in refusal.value.remedy
    loop.train(tmp_path, allow_changes=key, **change)
    assert list(tiny.record(tmp_path)["starts"][-1]["changes"]) == [key]
    assert tiny.losses(tmp_path, "step") == list(range(1, 9))


def test_extending_and_branching(tmp_path, ends_the_same):
    loop.train(tmp_path / "short", batches={"steps": 4})
    loop.train(tmp_path / "branch", resume_from_checkpoint=tmp_path / "short/checkpoints/step-00000004")
    loop.train(tmp_path / "short")
    ends_the_same(tmp_path / "short")
    ends_the_same(tmp_path / "branch")


def test_a_dataset_is_known_by_its_content_and_not_by_its_paths(tmp_path):
    class Files(torch.utils.data.Dataset):
        def __init__(self, folder, labels):
            self.paths, self.labels = [folder / "a", folder / "b"], labels

        def __len__(self):
            return 2

    def wrapped(points, indices):
        return Subset(ConcatDataset([TensorDataset(points)] * 2), indices)

    datasets = [wrapped(POINTS, [0, 1]), wrapped(POINTS, [0, 2]), wrapped(-POINTS, [0, 1]), ["a", "b"], ["a", "c"]]
    datasets += [Files(tmp_path, [0, 1]), Files(tmp_path, [1, 0])]
    assert len({describe_dataset(dataset) for dataset in datasets}) == len(datasets)
    assert describe_dataset(Files(tmp_path / "moved", [0, 1])) == describe_dataset(Files(tmp_path, [0, 1]))
    assert describe_dataset(range(5)) == ("5 examples", False)


@pytest.mark.parametrize(
    "content",
    [
        lambda last: {"input_ids": [[1], [last]]},
        lambda last: [1, 2, 3, last],
        lambda last: "text " * 1000 + str(last),
        lambda last: np.array(["a", str(last)]),
    ],
)
def test_a_change_beside_the_same_labels_is_seen(content):
    class Labelled:
        def __init__(self, last):
            self.content, self.labels = content(last), [0, 1]

        def __len__(self):
            return 2

    for wrap in (lambda dataset: dataset, lambda dataset: Subset(dataset, [0])):
        first, same, other = (describe_dataset(wrap(Labelled(last))) for last in (4, 4, 5))
        assert first == same != other


def test_the_step_can_be_read_after_the_block(tmp_path):
    with onward.Run(tmp_path / "run") as run:
        run.track(model=nn.Linear(4, 1))
        for _ in run.batches(TensorDataset(POINTS), batch_size=4):
            pass
    assert run.step == 3


def test_the_step_after_the_block_counts_the_one_that_finished_the_run(tmp_path):
    with onward.Run(tmp_path / "run") as run:
        run.track(model=nn.Linear(4, 1))
        for _ in run.batches(TensorDataset(POINTS), batch_size=4):
            run.finish()
            break
    assert run.step == tiny.record(tmp_path / "run")["step"] == 1
