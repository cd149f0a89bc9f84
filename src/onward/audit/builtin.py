"""What a checkpoint must hold: a small job, resumed with each part of its state left out in turn."""

import contextlib
import random
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from onward import console, signals
from onward.audit.hooks import AuditHooks
from onward.audit.runner import stopped_by_signal
from onward.audit.traces import AuditTrace, Case, TracePosition, compare
from onward.checkpoint.registry import GRADIENTS, RANDOM, STREAM
from onward.engine import rng
from onward.engine.hooks import installed
from onward.engine.run import Run
from onward.errors import Stopped

STEPS = 12
_BOUNDARY, _WITHIN = (5, 0), (5, 1)


class Scenario(NamedTuple):
    stop_at: TracePosition
    omit: tuple[str, ...] = ()


SCENARIOS = {
    "full_boundary": Scenario(_BOUNDARY),
    "model_optimizer_only": Scenario(_BOUNDARY, ("scheduler", RANDOM, STREAM, GRADIENTS)),
    "omit_rng": Scenario(_BOUNDARY, (RANDOM,)),
    "omit_stream": Scenario(_BOUNDARY, (STREAM,)),
    "omit_scheduler": Scenario(_BOUNDARY, ("scheduler",)),
    "full_mid_accumulation": Scenario(_WITHIN),
    "mid_without_gradients": Scenario(_WITHIN, (GRADIENTS,)),
}


def _train(folder: str, seed: int) -> None:
    with Run(folder, seed=seed) as run:
        inputs = torch.randn(48, 6)
        dataset = TensorDataset(inputs, torch.sin(inputs @ torch.randn(6, 1)))
        model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Dropout(0.25), nn.Linear(16, 1))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=4, gamma=0.7)
        run.track(model=model, optimizer=optimizer, scheduler=scheduler)
        for micro in run.batches(dataset, batch_size=12, micro_batch_size=4, steps=STEPS):
            features, targets = micro.batch
            noisy = features * random.uniform(0.9, 1.1) + float(np.random.normal(scale=0.05))
            (nn.functional.mse_loss(model(noisy), targets) * micro.weight).backward()
            if micro.last:
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()


def _run(folder: Path, seed: int, stop_at: TracePosition | None = None, omit: tuple[str, ...] = ()) -> AuditTrace:
    trace = folder.with_name(f"{folder.name}.trace")
    hooks = AuditHooks(str(folder), stop_at, omit, str(trace), STEPS)
    with installed(hooks), console.silenced(), rng.preserved(), contextlib.suppress(Stopped):
        _train(str(folder), seed)
    if signals.received():
        raise stopped_by_signal()
    seen = AuditTrace.read(trace)
    assert seen is not None
    return seen


def demonstrate(seed: int, scratch: Path) -> Iterator[Case]:
    expected = _run(scratch / "uninterrupted", seed)
    stopped = {place: scratch / f"stopped-{place[1]}" for place in (_BOUNDARY, _WITHIN)}
    for place, folder in stopped.items():
        _run(folder, seed, stop_at=place)
    for name, scenario in SCENARIOS.items():
        shutil.copytree(stopped[scenario.stop_at], scratch / name)
        yield compare(name, expected, _run(scratch / name, seed, omit=scenario.omit))
