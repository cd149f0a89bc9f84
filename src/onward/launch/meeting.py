"""The launchers of one job find each other, number their ranks, and notice when one of them is gone."""

import contextlib
import json
import socket
import time
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from onward import console, signals
from onward.errors import InputError, OnwardError
from onward.launch.endpoint import Endpoint, loopback_variables
from onward.settings.schema import Settings

_ARRIVAL_SECONDS = 900.0  # a scheduler may start the machines minutes apart
_SILENCE_SECONDS = 30.0
_ENDING_SECONDS = 90.0  # a failed job outlives a machine by the silence, the ranks' grace and the leaving
_POLL_SECONDS = 0.1
_FAILURE = "onward/failure"


class Meeting:
    """The first machine's launcher serves the store through which the launchers, and then the ranks, connect."""

    def __init__(self, settings: Settings) -> None:
        self._nodes, self._local_ranks = settings.nnodes, settings.nproc_per_node
        self._heard: dict[int, tuple[int, float]] = {}
        try:
            while (arrival := self._arrive(settings)) >= self._nodes:
                self._outwait_earlier_job()
            self.node, self._rank_counts = self._introduce(arrival)
        except dist.DistError:
            raise OnwardError(f"The first machine left {self.endpoint} before all had met.", "See its log.") from None

    def _arrive(self, settings: Settings) -> int:
        """Gives the number of machines that came before."""
        self.endpoint = _endpoint(settings)
        listener = _listen(self.endpoint, settings.node_rank if self._nodes > 1 else 0)
        if listener:
            self.endpoint = Endpoint(self.endpoint.host, listener.getsockname()[1])
        if self._nodes > 1:
            console.note(f"Waiting for {self._nodes} machines to meet at {self.endpoint}.")
        if not listener:
            self._wait_until(lambda: _answers(self.endpoint))
        self._store = dist.TCPStore(  # type: ignore[attr-defined, unused-ignore]
            self.endpoint.host,
            self.endpoint.port,
            is_master=listener is not None,
            timeout=timedelta(seconds=_SILENCE_SECONDS),
            wait_for_workers=False,
            master_listen_fd=listener.detach() if listener else None,
        )
        arrival, node = self._store.add("onward/arrivals", 1) - 1, 0 if listener else settings.node_rank
        self._store.set(f"onward/arrival/{arrival}", json.dumps([node, self._nodes, self._local_ranks]))
        self._is_host = listener is not None
        return arrival

    def _outwait_earlier_job(self) -> None:
        """A scheduler may restart this machine while the first is still ending the job that both were in."""
        console.note(f"The job at {self.endpoint} has its {self._nodes} machines. Waiting for it to end.")
        deadline = time.monotonic() + _ENDING_SECONDS
        with contextlib.suppress(dist.DistError):
            while time.monotonic() < deadline:
                signals.leave_if_stopped()
                self._store.check([_FAILURE])  # which raises once that job's store is gone
                time.sleep(_POLL_SECONDS)
            raise InputError(
                f"The job at {self.endpoint} has its {self._nodes} machines already, and is still running.",
                "Start the command on nnodes machines only, and give each job its own port.",
            )

    def _introduce(self, arrival: int) -> tuple[int, list[int]]:
        machines: list[tuple[int | None, int, int]] = []  # node_rank, nnodes, nproc_per_node
        while len(machines) < self._nodes and all(nodes == self._nodes for _, nodes, _ in machines):
            key = f"onward/arrival/{len(machines)}"
            self._wait_until(lambda: self._store.check([key]))  # noqa: B023
            machines.append(json.loads(self._store.get(key)))
        free = (number for number in range(self._nodes) if number not in [given for given, _, _ in machines])
        places = [next(free) if given is None else given for given, _, _ in machines]
        agreed = sorted(places) == list(range(self._nodes)) and all(nodes == self._nodes for _, nodes, _ in machines)
        if not agreed:
            if self._is_host:
                time.sleep(20 * _POLL_SECONDS)  # for the others to read the same, and say so too
            raise InputError(
                f"The machines at {self.endpoint} do not make one job: they have node_rank {places} and nnodes "
                f"{[nodes for _, nodes, _ in machines]}, and this one has nnodes {self._nodes}.",
                "Give all the same nnodes, and each its own node_rank.",
            )
        return places[arrival], [count for _, count in sorted(zip(places, (m[2] for m in machines), strict=True))]

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _ARRIVAL_SECONDS
        while not condition():
            signals.leave_if_stopped()
            if time.monotonic() > deadline:
                raise OnwardError(
                    f"The {self._nodes} machines did not meet at {self.endpoint} within "
                    f"{console.format_duration(_ARRIVAL_SECONDS)}.",
                    "Start the command on each, and check that all can reach that port of the first.",
                )
            time.sleep(_POLL_SECONDS)

    @property
    def ranks(self) -> range:
        """This machine's."""
        first = sum(self._rank_counts[: self.node])
        return range(first, first + self._local_ranks)

    def variables(self, rank: int) -> dict[str, str]:
        return {
            "RANK": str(rank),
            "WORLD_SIZE": str(sum(self._rank_counts)),
            "LOCAL_RANK": str(rank - self.ranks.start),
            "LOCAL_WORLD_SIZE": str(self._local_ranks),
            "GROUP_RANK": str(self.node),
            "MASTER_ADDR": self.endpoint.host,
            "MASTER_PORT": str(self.endpoint.port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",  # or rank 0 would try to serve a store of its own
            "TORCHELASTIC_RESTART_COUNT": "0",
            **loopback_variables(self.endpoint),
        }

    def trouble_elsewhere(self) -> str | None:
        """To be asked every second or so. A rank that waits for a GPU collective would not notice by itself."""
        if self._nodes == 1:
            return None
        try:
            self._store.add(f"onward/beats/{self.node}", 1)
            if self._store.check([_FAILURE]):
                return self._store.get(_FAILURE).decode()
            for node in range(1, self._nodes) if self.node == 0 else ():
                beats = self._store.add(f"onward/beats/{node}", 0)
                if node not in self._heard or self._heard[node][0] != beats:
                    self._heard[node] = (beats, time.monotonic())
                elif time.monotonic() - self._heard[node][1] > _SILENCE_SECONDS and not self._has_left(node):
                    self.announce(trouble := f"Machine {node} has not answered for {_SILENCE_SECONDS:.0f} s.")
                    return trouble
        except dist.DistError:
            return "The first machine's launcher is gone."
        return None

    def _has_left(self, node: int) -> bool:
        return self._store.check([f"onward/left/{node}"])

    def announce(self, trouble: str) -> None:
        with contextlib.suppress(dist.DistError):
            self._store.compare_set(_FAILURE, "", trouble)

    def leave(self) -> None:
        """The first machine stays a moment longer, so that the others do not take its exit for a failure."""
        deadline = time.monotonic() + _SILENCE_SECONDS / 3
        with contextlib.suppress(dist.DistError):
            self._store.set(f"onward/left/{self.node}", "")
            while self.node == 0 and time.monotonic() < deadline and not all(map(self._has_left, range(self._nodes))):
                time.sleep(_POLL_SECONDS)


def _endpoint(settings: Settings) -> Endpoint:
    if settings.nnodes == 1:
        return Endpoint("127.0.0.1", 0)
    if settings.rdzv_endpoint is None:
        raise InputError("nnodes above 1 needs an rdzv_endpoint.", "Give the first machine's host:port to all.")
    if (settings.node_rank or 0) >= settings.nnodes:
        raise InputError(f"node_rank is {settings.node_rank}, but nnodes is {settings.nnodes}.", "Count from 0.")
    return Endpoint.parse(settings.rdzv_endpoint)


def _listen(endpoint: Endpoint, node: int | None) -> socket.socket | None:
    """Without a node_rank, the first machine is the one that has the endpoint's address and gets its port."""
    if node:
        return None
    try:
        if node is None or endpoint.is_loopback:
            family = socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET
            listener = socket.create_server((endpoint.host, endpoint.port), family=family)
            if endpoint.is_loopback:
                return listener
            listener.close()
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        return socket.create_server(("", endpoint.port), family=family, dualstack_ipv6=both)
    except OSError as error:
        if node is None:
            return None
        raise InputError(
            f"Cannot listen at {endpoint}: {error.strerror}.",
            "Choose a free port for rdzv_endpoint, and give only one machine node_rank 0.",
        ) from None


def _answers(endpoint: Endpoint) -> bool:
    try:
        socket.create_connection((endpoint.host, endpoint.port), timeout=2).close()
    except OSError:
        return False
    return True
