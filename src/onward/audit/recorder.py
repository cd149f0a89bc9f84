"""Writes down what an audited run does, as checksums, so that an audit can compare two runs.

A rank's trace is a JSON object a line: one for the start, then one for each micro-batch.
"""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from onward.audit.untracked import checksum_if_storable, describe_untracked, script_variables
from onward.checkpoint.registry import LOG, Registry
from onward.checkpoint.safetensors_io import write_safetensors
from onward.checkpoint.serialization import StateEncoder
from onward.checkpoint.state_files import checksum_of
from onward.distributed.dtensor import local_part
from onward.engine.dataloader import Clock, MicroBatch


def trace_file(folder: Path, rank: int) -> Path:
    return folder / f"trace-{rank}.jsonl"


def weights_file(folder: Path, rank: int) -> Path:
    return folder / f"weights-{rank}.safetensors"


class Recorder:
    def __init__(self, folder: Path, rank: int, registry: Registry, *, watches_variables: bool) -> None:
        self._folder, self._rank, self._registry, self._watches_variables = folder, rank, registry, watches_variables
        # Every optimizer that steps, so that weights are compared even in a script that tracks nothing.
        self._optimizers: dict[int, torch.optim.Optimizer] = {}
        self._hook = register_optimizer_step_pre_hook(self._notice)
        folder.mkdir(parents=True, exist_ok=True)

    def _notice(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._optimizers[id(optimizer)] = optimizer

    def see_start(self, clock: Clock, seed: int, ranks: int) -> None:
        self._write({"step": clock.step, "passes": clock.passes, "seed": seed, "ranks": ranks, **self._state()})

    def see_micro_batch(self, clock: Clock, micro: MicroBatch, *, with_state: bool) -> None:
        batch = {"indices": micro.indices, "batch": checksum_if_storable(micro.batch)}
        self._write({"step": clock.step, "passes": clock.passes, **batch, **(self._state() if with_state else {})})

    def close(self, *, keep_weights: bool) -> None:
        self._hook.remove()
        if keep_weights:
            trained = {name: local_part(p)[0] for name, p in self._parameters().items() if p.requires_grad}
            write_safetensors(weights_file(self._folder, self._rank), trained)

    def _write(self, line: dict[str, Any]) -> None:
        with trace_file(self._folder, self._rank).open("a") as file:
            file.write(json.dumps(line) + "\n")

    def _variables(self) -> dict[str, Any]:
        return script_variables() if self._watches_variables else {}

    def _parameters(self) -> dict[str, torch.Tensor]:
        """The tracked ones and those that any optimizer updates, under the best names that are known."""
        known = {id(p): (name, p) for name, p in self._registry.parameters().items()}
        updated = set()
        for number, optimizer in enumerate(self._optimizers.values() if self._watches_variables else ()):
            for place, p in enumerate(p for group in optimizer.param_groups for p in group["params"]):
                known.setdefault(id(p), (f"unnamed.{number}.{place}", p))
                updated.add(id(p))
        for variable, value in self._variables().items():
            for key, p in value.named_parameters() if isinstance(value, nn.Module) else ():
                if id(p) in known and known[id(p)][0].startswith("unnamed."):
                    known[id(p)] = (f"{variable}.{key}", p)
        # A copy, such as an average, differs only because these do, so these are named first.
        return dict(sorted(known.values(), key=lambda item: id(item[1]) not in updated))

    def _state(self) -> dict[str, Any]:
        registry = self._registry
        weights = {name: checksum_of(parameter) for name, parameter in self._parameters().items()}
        state: dict[str, str] = {}
        for name, part in registry.parts.items():
            if isinstance(module := registry.objects.get(name), nn.Module):
                weights |= {f"{name}.{key}": checksum_of(buffer) for key, buffer in module.named_buffers()}
            elif name != LOG:  # a script may log the time of day
                encoder = StateEncoder()
                tree = encoder.encode(part.state(), name)
                state |= {key: checksum_of(tensor) for key, tensor in encoder.tensors.items()}
                state[name] = checksum_of(json.dumps(tree))
        optimizers = [*registry.of_kind(torch.optim.Optimizer), *self._optimizers.values()]
        rates = [float(group["lr"]) for optimizer in optimizers for group in optimizer.param_groups if "lr" in group]
        stepping = list(self._optimizers.values())
        untracked = describe_untracked(self._variables(), stepping, registry.objects) if self._watches_variables else {}
        return {"weights": weights, "state": state, "untracked": untracked, "rates": rates}
