"""Decoding on several ranks. All are given every request, each decodes its share, and all get every reply."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from onward.distributed.world import World
from onward.generation.decoder import ModelDecoder
from onward.generation.interface import Completion, Request, Sampling, Watcher

# Under FSDP the blocks are gathered once, or else for each token, which every rank must then ask for together.
WeightsMode = Literal["whole", "gathered", "lockstep"]


@dataclass(frozen=True)
class RankDecoder:
    decoder: ModelDecoder
    world: World
    weights: WeightsMode
    within_root: Callable[[Callable[[], Any]], Any]  # does the work inside a call of FSDP's root unit

    @torch.no_grad()
    def generate(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        *,
        should_stop: Callable[[], bool] = bool,
        watcher: Watcher | None = None,
    ) -> list[Completion] | None:
        """The ranks ask `should_stop` together. `watcher` sees only this rank's tokens."""
        self.decoder.check(requests)
        own = _shares(requests, self.world.size)[self.world.rank]

        def stops_while_working() -> bool:
            self.world.all_max(True)
            return should_stop()

        def work() -> list[Completion] | None:
            with self._holding_weights():
                found = self.decoder.generate(
                    [requests[place] for place in own],
                    sampling,
                    should_stop=stops_while_working,
                    watcher=watcher and (lambda place, token, ends: watcher(own[place], token, ends)),
                )
                return found if found is not None and self._wait_for_the_others(should_stop) else None

        found = self.within_root(work)
        if found is None:
            return None
        every = dict(itertools.chain(*self.world.gather(list(zip(own, found, strict=True)))))
        return [every[place] for place in range(len(requests))]

    def _holding_weights(self) -> contextlib.AbstractContextManager[None]:
        if self.weights != "gathered":
            return contextlib.nullcontext()
        from onward.distributed.gathering import gathered  # FSDP takes a second to import

        return gathered(self.decoder.model)

    def _wait_for_the_others(self, should_stop: Callable[[], bool]) -> bool:
        """False if a stop came first."""
        model = self.decoder.model
        while self.world.all_max(False)[0]:
            if should_stop():
                return False
            if self.weights == "lockstep":
                token = torch.zeros(1, 1, dtype=torch.int64, device=model.get_input_embeddings().weight.device)
                model(input_ids=token, use_cache=False)
        return True


def _shares(requests: Sequence[Request], ranks: int) -> list[list[int]]:
    """Prompts are dealt out by length. The samples of a prompt stay together, unless a rank would then be idle."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for place, request in enumerate(requests):
        groups.setdefault(tuple(request.prompt), []).append(place)
    dealt = [groups[prompt] for prompt in sorted(groups, key=len, reverse=True)]
    if len(dealt) < ranks:
        dealt = [[place] for group in dealt for place in group]
    shares: list[list[int]] = [[] for _ in range(ranks)]
    for group in dealt:
        min(shares, key=len).extend(group)
    return shares
