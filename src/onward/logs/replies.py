"""The first few held-out replies of each evaluation: `replies/step-N.jsonl` in the run, one JSON object a line."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from onward import atomic_io
from onward.ledger import Ledger

REPLIES = "replies"
_FILE_NAME = re.compile(r"step-(0|[1-9][0-9]*)\.jsonl")


@dataclass(frozen=True, kw_only=True)
class LoggedReply:
    set: str | None = None  # the held-out set, where there are several
    prompt: str
    answer: str | None = None  # the row's own
    completion: str
    finished: bool  # whether it ended with a stop token
    scores: Mapping[str, float | None] = field(default_factory=dict)  # by the metric's name, without `eval_`


def prompt_as_text(prompt: str | list[dict[str, Any]]) -> str:
    if isinstance(prompt, str):
        return prompt
    if len(prompt) == 1:
        return str(prompt[0]["content"])
    return "\n".join(f"{turn['role']}: {turn['content'] or json.dumps(turn.get('tool_calls'))}" for turn in prompt)


def replies_file(run_dir: Path, step: int) -> Path:
    return run_dir / REPLIES / f"step-{step}.jsonl"


def write_replies(run_dir: Path, step: int, replies: Iterable[LoggedReply]) -> None:
    """Replaces that step's file at once. Only the process that holds the folder may call it."""
    path = replies_file(run_dir, step)
    path.parent.mkdir(exist_ok=True)
    Ledger(run_dir).claim(f"{REPLIES}/{path.name}")
    # A lone surrogate becomes JSON's own escape for it.
    atomic_io.replace_file(path, "".join(map(_line, replies)).encode(errors="backslashreplace"))


def _line(reply: LoggedReply) -> str:
    scores = {
        name: float(score) if score is not None and math.isfinite(score) else None
        for name, score in reply.scores.items()
    }
    return json.dumps(vars(replace(reply, finished=bool(reply.finished), scores=scores)), ensure_ascii=False) + "\n"


def steps_with_replies(run_dir: Path) -> list[int]:
    """In rising order."""
    matches = (_FILE_NAME.fullmatch(path.name) for path in (run_dir / REPLIES).glob("step-*.jsonl") if path.is_file())
    return sorted(int(match[1]) for match in matches if match)


def read_replies(run_dir: Path, step: int) -> list[LoggedReply]:
    """Raises `ValueError`, which names the line, if the file is damaged."""
    replies = []
    for number, line in enumerate(replies_file(run_dir, step).read_bytes().splitlines(), 1):
        try:
            replies += [_parsed(line)] if line.strip() else []
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
            raise ValueError(f"line {number} is not a reply") from None
    return replies


def _parsed(line: bytes) -> LoggedReply:
    row = json.loads(line)
    return LoggedReply(
        set=None if row["set"] is None else str(row["set"]),
        prompt=str(row["prompt"]),
        answer=None if row["answer"] is None else str(row["answer"]),
        completion=str(row["completion"]),
        finished=bool(row["finished"]),
        scores={name: None if score is None else float(score) for name, score in row["scores"].items()},
    )


def remove_replies(run_dir: Path, *, after_step: int = -1) -> None:
    """Removes the files of the steps that a resume goes back over, or by default all. It leaves the user's own."""
    later = [step for step in steps_with_replies(run_dir) if step > after_step]
    Ledger(run_dir).remove(*(f"{REPLIES}/{replies_file(run_dir, step).name}" for step in later))
