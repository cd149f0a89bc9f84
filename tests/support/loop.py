"""A custom loop with every source of randomness, for use in a test's process or as a script.

As a script: loop.py FOLDER [OPTIONS_AS_JSON]. Its `signal_at`, [signal, step, micro-batch], is sent to the group.
"""

import json
import multiprocessing
import os
import random
import signal
import sys
from collections import Counter

import numpy as np
import torch
from torch import nn

import onward


class Noisy(torch.utils.data.Dataset):
    """With random augmentation."""

    def __init__(self, size, shift=0.0, padding=0):
        self.points, self.padding = torch.linspace(-1, 1, size * 3).reshape(size, 3) + shift, padding

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        noise = torch.randn(3) + random.random() + np.random.rand()
        return self.points[index] + 0.1 * noise, self.points[index].sum(0, keepdim=True), torch.zeros(self.padding)


def warm_cosine(optimizer):
    schedulers = torch.optim.lr_scheduler
    phases = [schedulers.LinearLR(optimizer, 0.1, total_iters=3), schedulers.CosineAnnealingLR(optimizer, 9)]
    return schedulers.SequentialLR(optimizer, phases, [3])


def train(
    folder,
    *,
    size=10,
    shift=0.0,
    padding=0,
    batches=None,
    schedule=warm_cosine,
    after_pass=None,
    seen=None,
    **options,
):
    """`seen` gets each micro-batch's step, examples and learning rate. `after_pass` gets its number in the step."""
    with onward.Run(folder, **options) as run:
        model = nn.Sequential(nn.Linear(3, 5), nn.Dropout(0.3), nn.Tanh(), nn.Linear(5, 1))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
        scheduler, passes = schedule(optimizer), Counter()
        run.track(model=model, optimizer=optimizer, scheduler=scheduler, passes=passes)
        sizes = {"batch_size": 4, "micro_batch_size": 2, "steps": 8} | (batches or {})
        for micro in run.batches(Noisy(size, shift, padding), **sizes):
            inputs, targets, _ = micro.batch
            loss = nn.functional.mse_loss(model(inputs * random.uniform(0.9, 1.1) + np.random.normal(0, 0.1)), targets)
            (loss * micro.weight).backward()
            run.log(loss=loss, tokens=len(inputs))
            passes[micro.step] += 1
            if seen is not None:
                seen.append((micro.step, micro.indices, optimizer.param_groups[0]["lr"]))
            if micro.last:
                run.reduce_gradients()
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if after_pass:
                after_pass(run, micro, passes[micro.step])
    return model, optimizer


def signal_at(step, number, kind=signal.SIGTERM, send=signal.raise_signal):
    return lambda run, micro, passes: send(kind) if (micro.step, passes) == (step, number) else None


def stopped(folder, **options):
    try:
        train(folder, **options)
    except onward.Stopped as stop:
        return stop
    raise AssertionError("the run did not stop")


def _signal_group(kind):
    print("workers:", *(child.pid for child in multiprocessing.active_children()), flush=True)
    os.kill(os.getpid(), kind) if kind == signal.SIGKILL else os.killpg(0, kind)


if __name__ == "__main__":
    given = json.loads(sys.argv[2]) if sys.argv[2:] else {}
    if place := given.pop("signal_at", None):
        given["after_pass"] = signal_at(place[1], place[2], place[0], _signal_group)
    train(sys.argv[1], **given)
    print("after the loop")
