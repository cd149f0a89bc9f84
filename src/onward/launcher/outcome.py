"""How a rank ended, and which of many such endings the user hears of."""

import contextlib
import os
import re
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import torch.distributed as dist

from onward import compat
from onward.errors import InputError, OnwardError, Stopped, TemporaryError

HOW_TO_RESUME = "Run the same command to resume from the last checkpoint."

_LOST_PEER = re.compile(r"(closed|reset) by (remote )?peer|Broken pipe.*gloo|gloo.*Broken pipe|remote process exited")
_SAME_ERROR_SECONDS = 3.0

# The first of these that any rank has is the job's: those after it may be its consequences.
OutcomeKind = Literal["bad input", "failed", "killed", "temporary", "lost", "exit", "stopped", "done"]
_ORDER = get_args(OutcomeKind)
_ERRORS: dict[OutcomeKind, type[OnwardError]] = {
    "bad input": InputError,
    "temporary": TemporaryError,
    "failed": OnwardError,
}


@dataclass(frozen=True)
class Outcome:
    kind: OutcomeKind
    cause: str = ""
    remedy: str = ""

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "Outcome":
        if isinstance(error, Stopped):
            return cls("stopped", error.reason)
        for kind, error_type in _ERRORS.items():
            if isinstance(error, error_type):
                return cls(kind, error.cause, error.remedy)
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            return cls("exit", str(error.code)) if error.code else cls("done")
        if _is_lost_peer(error):
            return cls(
                "lost", f"Rank {rank} lost its connection to another rank, which failed or was killed.", HOW_TO_RESUME
            )
        return cls("failed", f"Rank {rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}")

    @property
    def is_failure(self) -> bool:
        return self.kind not in ("exit", "stopped", "done")

    def take_effect(self) -> None:
        if self.kind == "stopped":
            raise Stopped(self.cause)
        if self.kind == "exit":
            raise SystemExit(int(self.cause))
        if self.is_failure:
            raise _ERRORS.get(self.kind, OnwardError)(self.cause, self.remedy) from None


def job_outcome(outcomes: Sequence[Outcome]) -> Outcome:
    return min(outcomes, key=lambda outcome: _ORDER.index(outcome.kind))


def _is_lost_peer(error: BaseException) -> bool:
    """gloo raises a plain RuntimeError."""
    is_network = isinstance(error, dist.DistNetworkError)
    return is_network or (isinstance(error, RuntimeError) and bool(_LOST_PEER.search(str(error))))


@contextlib.contextmanager
def reported_once() -> Iterator[None]:
    """For ranks that another launcher started: of those with the same error, all but one exit without a word."""
    try:
        yield
    except OnwardError as error:
        if dist.is_initialized() and not _is_first_with(str(error)):
            raise SystemExit(error.exit_code) from None
        raise
    except RuntimeError as error:
        if _is_lost_peer(error):
            Outcome.of(error, int(os.environ["RANK"])).take_effect()
        raise


def _is_first_with(message: str) -> bool:
    """Through the store, since a collective would wait for ever for ranks that have no error."""
    store, key = compat.default_store(), f"onward/error/{message}"
    is_first, deadline = True, time.monotonic() + _SAME_ERROR_SECONDS
    with contextlib.suppress(dist.DistError):
        is_first = store.add(key, 1) == 1
        while store.add(key, 0) < dist.get_world_size() and time.monotonic() < deadline:  # rank 0 may hold the store
            time.sleep(0.05)
    return is_first
