"""The samples of an on-policy run, one JSON object a line. The file can be gigabytes, so it is never read whole."""

import bisect
import heapq
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from onward.logs.replies import LoggedReply, prompt_as_text

COMPLETIONS = "completions.jsonl"
REWARD = "reward"

_LINE_BYTES = 16 * 2**20
_STEP_BYTES = 64 * 2**20
_KEPT = 2  # at each end


@dataclass(frozen=True)
class StepSamples:
    """A reply's `scores` hold its `reward`, and where there are several functions, the score of each."""

    count: int  # that were read
    best: tuple[LoggedReply, ...]  # the best first
    worst: tuple[LoggedReply, ...]  # the worst first; none if no reward is lower than the best


def first_and_last_samples(run_dir: Path, reached: float) -> dict[int, StepSamples]:
    """By step. A live or killed run has samples beyond the step `reached`, which are left out.

    Raises `ValueError`, which names the place, if a line that is needed is damaged.
    """
    with (run_dir / COMPLETIONS).open("rb") as file:
        offsets = range(file.seek(0, 2))

        def step_at(offset: int) -> float:
            return next((step for step, _ in _samples_from(file, offset)), math.inf)

        end = bisect.bisect_right(offsets, reached, key=step_at)
        if not end:
            return {}
        steps = (step_at(0), step_at(end - 1))
        starts = {step: bisect.bisect_left(offsets, step, key=step_at) for step in steps}
        return {int(step): _extremes(file, start, step) for step, start in starts.items()}


def _extremes(file: BinaryIO, start: int, step: float) -> StepSamples:
    count, best, worst = 0, list[LoggedReply](), list[LoggedReply]()
    for its_step, reply in _samples_from(file, start):
        if its_step != step:
            break
        count += 1
        if reply not in best:
            best = heapq.nlargest(_KEPT, [*best, reply], key=_reward)
        if reply not in worst and _reward(reply) > -math.inf:
            worst = heapq.nsmallest(_KEPT, [*worst, reply], key=_reward)
        if file.tell() - start > _STEP_BYTES:
            break
    worst = [reply for reply in worst if _reward(reply) < _reward(best[0])]
    best = [reply for reply in best if not worst or _reward(reply) > _reward(worst[0])]
    return StepSamples(count, tuple(best), tuple(reply for reply in worst if reply not in best))


def _reward(reply: LoggedReply) -> float:
    reward = reply.scores[REWARD]
    return -math.inf if reward is None else reward


def _samples_from(file: BinaryIO, offset: int) -> Iterator[tuple[int, LoggedReply]]:
    """The lines that begin at `offset` or later, without a last one that is still being written."""
    file.seek(max(0, offset - 1))
    if offset:
        _line(file)
    while (line := _line(file)).endswith(b"\n"):
        if line.strip():
            try:
                yield _parsed(json.loads(line))
            except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
                raise ValueError(f"the line at byte {file.tell() - len(line):,} is not a sample") from None


def _line(file: BinaryIO) -> bytes:
    line = file.readline(_LINE_BYTES)
    if len(line) == _LINE_BYTES:
        raise ValueError(f"the line at byte {file.tell() - len(line):,} is over {_LINE_BYTES >> 20} MiB long")
    return line


def _parsed(row: dict[str, Any]) -> tuple[int, LoggedReply]:
    each = row.get("rewards") or {}
    scores = {REWARD: row.get(REWARD)} | {name: each[name] for name in each if len(each) > 1 and name != REWARD}
    return int(row["step"]), LoggedReply(
        prompt=prompt_as_text(row["prompt"]),
        completion=str(row["completion"]),
        finished=bool(row["finished"]),
        scores={name: None if score is None else float(score) for name, score in scores.items()},
    )
