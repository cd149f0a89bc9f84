"""The launchers of one job find each other, number their ranks, and notice when one of them is gone.

torch's elastic rendezvous does not serve: it numbers the machines by their addresses, whatever node_rank says,
unpickles what any peer wrote to the store, and cannot be stopped while it waits.
"""

import contextlib
import dataclasses
import errno
import json
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from onward import console, signals
from onward.errors import InputError, TemporaryError
from onward.launcher.endpoint import Endpoint, loopback_variables
from onward.launcher.outcome import HOW_TO_RESUME, Outcome
from onward.settings.schema import Settings

_ARRIVAL_SECONDS = 900.0  # a scheduler may start the machines minutes apart
_ROLL_CALL_SECONDS = 10.0
_SILENCE_SECONDS = 30.0
_ENDING_SECONDS = 90.0  # a failed job outlives a machine by the silence, the ranks' grace and the leaving
_POLL_SECONDS = 0.1
_MEMBERS, _FAILURES = "onward/members", "onward/failures"


class _Machine(NamedTuple):
    arrival: int  # the number of machines that came before it
    node_rank: int | None
    nnodes: int
    nproc_per_node: int


class Rendezvous:
    """The first machine's launcher serves the store through which the launchers, and then the ranks, connect."""

    def __init__(self, settings: Settings) -> None:
        self._nodes, self._local_ranks = settings.nnodes, settings.nproc_per_node
        self._heard: dict[int, tuple[int, float]] = {}
        self._failures: list[Outcome] = []
        try:
            while True:
                me = self._arrive(settings)
                members = self._choose_members(me) if self._is_host else self._await_members(me)
                if me in members:
                    break
                self._outwait_earlier_job()
        except dist.DistError:
            raise TemporaryError(
                f"The first machine left the rendezvous at {self.endpoint} before all had joined.",
                "See its log, and start the job again.",
            ) from None
        places = self._number(members)
        self.node = places[me]
        self._rank_counts = [member.nproc_per_node for member in sorted(members, key=places.__getitem__)]

    def _arrive(self, settings: Settings) -> _Machine:
        self.endpoint = _endpoint(settings)
        listener = _listen(self.endpoint, settings.node_rank if self._nodes > 1 else 0)
        if listener:
            self.endpoint = Endpoint(self.endpoint.host, listener.getsockname()[1])
        if self._nodes > 1:
            console.note(f"Waiting for {self._nodes} machines to join the rendezvous at {self.endpoint}.")
        if not listener:
            self._wait_until(lambda: _answers(self.endpoint))
        self._is_host = listener is not None
        self._store = dist.TCPStore(  # type: ignore[attr-defined, unused-ignore]
            self.endpoint.host,
            self.endpoint.port,
            is_master=self._is_host,
            timeout=timedelta(seconds=_SILENCE_SECONDS),
            wait_for_workers=False,
            master_listen_fd=listener.detach() if listener else None,
        )
        arrival = self._store.add("onward/arrivals", 1) - 1
        me = _Machine(arrival, 0 if self._is_host else settings.node_rank, self._nodes, self._local_ranks)
        self._store.set(f"onward/arrival/{arrival}", json.dumps(me))
        return me

    def _choose_members(self, host: _Machine) -> list[_Machine]:
        """Only machines that still wait count, so that one which a scheduler has replaced does not count twice."""
        others: list[_Machine] = []
        passed_over: dict[int, int] = {}  # by arrival, its count of calls when it missed a roll call

        def are_all_here() -> bool:
            for arrival in range(self._store.add("onward/arrivals", 0)):
                is_new = all(other.arrival != arrival for other in others)
                if is_new and self._calls(arrival) > passed_over.get(arrival, 0):
                    others.append(_Machine(*json.loads(self._store.get(f"onward/arrival/{arrival}"))))
            if is_decided():
                silent = self._roll_call([other.arrival for other in others])
                passed_over.update(silent)
                others[:] = [other for other in others if other.arrival not in silent]
            return is_decided()

        def is_decided() -> bool:
            return len(others) >= self._nodes - 1 or any(other.nnodes != self._nodes for other in others)

        self._wait_until(are_all_here)
        members = [host, *others[: self._nodes - 1]]
        self._store.set(_MEMBERS, json.dumps(members))
        return members

    def _calls(self, arrival: int) -> int:
        """A machine that waits for the host's choice raises this count several times a second."""
        return self._store.add(f"onward/waiting/{arrival}", 0)

    def _roll_call(self, arrivals: list[int]) -> dict[int, int]:
        """Gives the counts of those that stay silent."""
        silent = {arrival: self._calls(arrival) for arrival in arrivals}
        deadline = time.monotonic() + _ROLL_CALL_SECONDS
        while silent and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            silent = {arrival: calls for arrival, calls in silent.items() if self._calls(arrival) == calls}
        return silent

    def _await_members(self, me: _Machine) -> list[_Machine]:
        def are_chosen() -> bool:
            self._store.add(f"onward/waiting/{me.arrival}", 1)
            return self._store.check([_MEMBERS])

        self._wait_until(are_chosen)
        return [_Machine(*member) for member in json.loads(self._store.get(_MEMBERS))]

    def _outwait_earlier_job(self) -> None:
        """A scheduler may restart this machine while the first is still ending the job that both were in."""
        console.note(f"The job at {self.endpoint} has its {self._nodes} machines. Waiting for it to end.")
        deadline = time.monotonic() + _ENDING_SECONDS
        with contextlib.suppress(dist.DistError):
            while time.monotonic() < deadline:
                signals.leave_if_stopped()
                self._store.check([_MEMBERS])  # which raises once that job's store is gone
                time.sleep(_POLL_SECONDS)
            raise TemporaryError(
                f"The job at {self.endpoint} has its {self._nodes} machines already, and is still running.",
                "Start the command on nnodes machines only, and give each job its own port.",
            )

    def _number(self, members: list[_Machine]) -> dict[_Machine, int]:
        given = {member.node_rank for member in members}
        free = (number for number in range(len(members)) if number not in given)
        places = {member: next(free) if member.node_rank is None else member.node_rank for member in members}
        sizes = [member.nnodes for member in members]
        if sorted(places.values()) != list(range(self._nodes)) or set(sizes) != {self._nodes}:
            if self._is_host:
                time.sleep(20 * _POLL_SECONDS)  # for the others to read the same, and say so too
            raise InputError(
                f"The machines at {self.endpoint} do not make one job: they have node_rank {list(places.values())} "
                f"and nnodes {sizes}.",
                "Give all the same nnodes, and each its own node_rank.",
            )
        return places

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _ARRIVAL_SECONDS
        while not condition():
            signals.leave_if_stopped()
            if time.monotonic() > deadline:
                raise TemporaryError(
                    f"The {self._nodes} machines did not all join the rendezvous at {self.endpoint} within "
                    f"{console.format_duration(_ARRIVAL_SECONDS)}.",
                    "Start the command on each, and check that all can reach that port of the first.",
                )
            time.sleep(_POLL_SECONDS)

    @property
    def ranks(self) -> range:
        """The ranks of this machine."""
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

    def failures(self) -> list[Outcome]:
        """The failures of all machines. Ask often, since a rank that waits for a GPU collective notices none."""
        if self._nodes == 1:
            return []
        try:
            self._store.add(f"onward/beats/{self.node}", 1)
            if not self._failures and (node := self._silent_machine()):
                cause = f"Machine {node} has not answered for {_SILENCE_SECONDS:.0f} s."
                self.announce(Outcome("lost", cause, HOW_TO_RESUME))
            if self._store.check([_FAILURES]):
                self._failures = [Outcome(**json.loads(line)) for line in self._store.get(_FAILURES).splitlines()]
        except dist.DistError:
            return [*self._failures, Outcome("lost", "The first machine's launcher is gone.", HOW_TO_RESUME)]
        return self._failures

    def _silent_machine(self) -> int | None:
        for node in range(1, self._nodes) if self._is_host else ():
            beats = self._store.add(f"onward/beats/{node}", 0)
            if node not in self._heard or self._heard[node][0] != beats:
                self._heard[node] = (beats, time.monotonic())
            elif time.monotonic() - self._heard[node][1] > _SILENCE_SECONDS and not self._has_left(node):
                return node
        return None

    def _has_left(self, node: int) -> bool:
        return self._store.check([f"onward/left/{node}"])

    def announce(self, failure: Outcome) -> None:
        with contextlib.suppress(dist.DistError):
            line = json.dumps(dataclasses.asdict(failure)) + "\n"
            self._store.append(_FAILURES, line)  # type: ignore[attr-defined]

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
        kind = TemporaryError if error.errno == errno.EADDRINUSE else InputError  # an earlier job may still be ending
        raise kind(
            f"Cannot listen at {endpoint}: {error.strerror}.",
            "Choose a free port for rdzv_endpoint, and give only one machine node_rank 0.",
        ) from None


def _answers(endpoint: Endpoint) -> bool:
    try:
        socket.create_connection((endpoint.host, endpoint.port), timeout=2).close()
    except OSError:
        return False
    return True
