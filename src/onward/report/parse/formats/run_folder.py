"""The folder of an onward run, which may be live and may have no entries yet."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onward.errors import InputError
from onward.logs.completions import COMPLETIONS, StepSamples, first_and_last_samples
from onward.logs.replies import REPLIES, LoggedReply, read_replies, replies_file, steps_with_replies
from onward.logs.writers import FORMAT_VERSION, TRAINER_STATE, TRAINING_LOG
from onward.report.parse.formats.json_logs import check_document_size, count_in, parse_json
from onward.report.parse.log_file import LogFile
from onward.report.parse.run_log import FINISHED, SHARES, Curve, Restart, RunLog, own_key
from onward.report.parse.settings import changed_settings
from onward.report.parse.steps import merged

FORMAT = "onward"
# The name in the log -> the key of its curve. No other name is interpreted, since it may be the user's own.
_SAME_NAMES = ("loss", "eval_loss", "accuracy", "eval_accuracy", "reward", "epoch", "learning_rate", "grad_norm")
_COUNTERS = ("loss_scale", "loss_scale_backoffs", "skipped_steps", "supervised_tokens", "computed_tokens")
_STATE_KEYS = {name: name for name in (*_SAME_NAMES, *_COUNTERS)} | {
    "eval_mean_token_accuracy": "eval_accuracy",
    "total_tokens": "tokens",
    "tokens_per_second_per_gpu": "tokens_per_second_per_device",
    "memory/max_allocated (GiB)": "memory",
    "memory/max_active (GiB)": "memory/max_active (GiB)",
    "memory/device_reserved (GiB)": "reserved_memory",
}
_TABLE_KEYS = {
    "training_steps": "step",
    "training_tokens": "tokens",
    "training_loss": "loss",
    "walltime": "seconds",
    "gputime": "device_seconds",
    "learning_rate": "learning_rate",
}
_OF_A_SET = re.compile("eval_(.+?)_(loss|(?:mean_token_)?accuracy)")
_OF_A_SOURCE = re.compile("source/([^/]+)/(tokens|loss)")
_ENVIRONMENT_DETAILS = ("ranks", "device", "processor")


def is_run_folder(folder: Path) -> bool:
    """Other tools write a run.json too."""
    path = folder / "run.json"
    return path.is_file() and bool(
        re.match(r'\s*\{(?=.*"format_version")(?=.*"status")', LogFile(path, "").start, re.DOTALL)
    )


def read(folder: Path, name: str) -> RunLog:
    record = _mapping(_document(LogFile(folder / "run.json", name))[0])
    if (count_in(record, "format_version") or 0) > FORMAT_VERSION:
        raise InputError(
            f"{folder} was written by a newer onward (format {record['format_version']}).", "Upgrade onward."
        )
    state, table = LogFile(folder / TRAINER_STATE, name), LogFile(folder / TRAINING_LOG, name)
    curves, aliases, unchecked = _curves(_table_rows(table), table), {}, []
    logged = _curves(_entries(state), state)
    settings = _mapping(record.get("settings"))
    # While the run is live, the log is ahead of run.json.
    step = max([count_in(record, "step") or 0, *(float(curve.steps[-1]) for curve in logged.values())])
    replies, unread = _replies(folder, step)
    completions, unread_samples = _completions(folder, step)
    metrics = _reply_metrics(settings, replies, logged)
    of_replies = {f"{prefix}{metric}": metric for prefix in _evaluation_prefixes(logged) for metric in metrics}
    for logged_as, curve in logged.items():
        key = None if logged_as in of_replies else _known_key(logged_as, logged)
        if key is None:
            key = own_key(logged_as)
            if of_replies.get(logged_as) not in SHARES:
                unchecked.append(key)
            if not np.isfinite(curve.values).all():
                curves[f"non_finite/{logged_as}"] = curve.where(~np.isfinite(curve.values))
        if key in ("memory", "reserved_memory"):
            curve = Curve(curve.steps, curve.values * 2**30)
        elif key != logged_as and own_key(logged_as) == logged_as:
            aliases[logged_as] = key
        curves[key] = curve
    assumptions = tuple(_accuracies_to_fractions(curves))
    left_out = _list(_mapping(record.get("origins")).get("defaulted"))
    starts = [_mapping(start) for start in _list(record.get("starts"))]
    environment = _mapping(starts[-1].get("environment")) if starts else {}
    return RunLog(
        str(settings.get("run_name") or name),
        FORMAT,
        curves,
        step=step,
        total_steps=count_in(record, "total_steps"),
        status=str(record.get("status")),
        restarts=tuple(map(_restart, starts, starts[1:])),
        details={
            **settings,
            **{key: environment[key] for key in _ENVIRONMENT_DETAILS if key in environment},
            **_flops(record, starts),
        },
        assumptions=assumptions,
        warnings=(*state.warnings, *table.warnings, *unread, *unread_samples),
        unchecked=tuple(unchecked),
        aliases=aliases,
        changed_settings=changed_settings(settings, left_out),
        reply_metrics=metrics,
        replies=replies,
        completions=completions,
    )


def _flops(record: Mapping[str, Any], starts: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """A run's speed can be set against a device's peak only if it has had one kind of device."""
    devices = {str(_mapping(start.get("environment")).get("processor")) for start in starts}
    flops = _mapping(record.get("plan")).get("flops_per_token")
    return {"flops_per_token": flops} if flops and len(devices) == 1 else {}


def _replies(folder: Path, reached: float) -> tuple[dict[int, tuple[LoggedReply, ...]], list[str]]:
    """Those of the first and the last evaluation, and what could not be read."""
    steps = [step for step in steps_with_replies(folder) if step <= reached]
    replies, unread = {}, []
    for step in dict.fromkeys(steps[:1] + steps[-1:]):
        path = replies_file(folder, step)
        try:
            check_document_size(LogFile(path, path.name))
            replies[step] = tuple(read_replies(folder, step))
        except FileNotFoundError:
            continue  # a resume has just removed it
        except ValueError as error:
            unread.append(f"{REPLIES}/{path.name} is left out, since {error}")
    return replies, unread


def _completions(folder: Path, reached: float) -> tuple[dict[int, StepSamples], list[str]]:
    try:
        return first_and_last_samples(folder, reached) if (folder / COMPLETIONS).is_file() else {}, []
    except ValueError as error:
        return {}, [f"{COMPLETIONS} is left out, since {error}"]


def _reply_metrics(
    settings: Mapping[str, Any], replies: Mapping[int, tuple[LoggedReply, ...]], logged: Mapping[str, Curve]
) -> tuple[str, ...]:
    """Only the settings or the replies can tell that a figure such as `eval_f1` is one of generated text."""
    names = [str(named).rpartition(":")[2] for named in _list(settings.get("eval_metrics"))]
    names += [name for of_step in replies.values() for reply in of_step for name in reply.scores]
    if not names and not replies:
        return ()
    return tuple(name for name in dict.fromkeys([*names, FINISHED]) if f"eval_{name}" in logged)


def _evaluation_prefixes(logged: Mapping[str, Curve]) -> list[str]:
    """`eval_`, and `eval_SET_` for each set."""
    return ["eval_", *(name.removesuffix("loss") for name in logged if re.fullmatch("eval_.+_loss", name))]


def _known_key(name: str, logged: Mapping[str, Curve]) -> str | None:
    if name in ("accuracy", "eval_accuracy") and (logged[name].values > 100).any():
        return None  # a count of right answers
    if of_a_source := _OF_A_SOURCE.fullmatch(name):
        return f"source_{of_a_source[2]}/{of_a_source[1]}"
    of_a_set = _OF_A_SET.fullmatch(name)
    if of_a_set and f"eval_{of_a_set[1]}_loss" in logged:
        return f"eval_loss/{of_a_set[1]}" if of_a_set[2] == "loss" else name
    return _STATE_KEYS.get(name)


def _accuracies_to_fractions(curves: dict[str, Curve]) -> Iterator[str]:
    for key in ("accuracy", "eval_accuracy"):
        if key in curves and (curves[key].values > 1).any():
            curves[key] = Curve(curves[key].steps, curves[key].values / 100)
            yield f"{key!r} has no unit, and is read as per cent."


def _document(source: LogFile) -> tuple[Any, bool]:
    """As onward wrote it. The clean-up of other trainers' output would take `[5m` in a name for a colour code."""
    check_document_size(source)
    return parse_json(source, source.path.read_text(encoding="utf-8", errors="replace"))


def _entries(state: LogFile) -> Iterator[Mapping[str, Any]]:
    if state.path.exists():
        document, whole = _document(state)
        history = _list(_mapping(document).get("log_history"))
        yield from map(_mapping, history if whole else history[:-1])


def _table_rows(table: LogFile) -> Iterator[Mapping[str, Any]]:
    if table.path.exists():
        lines = table.lines()
        keys = [_TABLE_KEYS.get(heading) for heading in next(lines, "").split(",")]
        for line in filter(None, lines):
            yield {key: cell for key, cell in zip(keys, line.split(","), strict=False) if key and cell}


def _curves(entries: Iterable[Mapping[str, Any]], source: LogFile) -> dict[str, Curve]:
    points: defaultdict[str, list[tuple[int, float]]] = defaultdict(list)
    broken = []
    for place, entry in enumerate(entries, 1):
        try:
            step = int(entry["step"])
            for name, value in entry.items():
                if value is not None:
                    points[name].append((step, float(value)))
                elif name == "loss" and "completions/mean_length" not in entry:  # a step may learn from no reply
                    points[name].append((step, math.nan))
        except (KeyError, ValueError, TypeError, OverflowError):
            broken.append(place)
    if broken:
        source.warnings.append(f"{len(broken)} entries of {source.path.name} are damaged, first entry {broken[0]}")
    return {name: merged(*np.array(pairs, float).T) for name, pairs in points.items() if pairs and name != "step"}


def _restart(before: Mapping[str, Any], start: Mapping[str, Any]) -> Restart:
    resumed = count_in(start, "from_step") or 0
    changes = {key: _mapping(change) for key, change in _mapping(start.get("changes")).items()}
    settings = [f"{key} from {change.get('old')} to {change.get('new')}" for key, change in changes.items()]
    described = "; ".join([*settings, *map(str, _list(start.get("weaker_because")))])
    exact = start.get("promise") == "exact" and not described
    return Restart(resumed + 1, count_in(before, "to_step") or resumed, exact, described)


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
