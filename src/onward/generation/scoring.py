"""Scores replies with built-in metrics and with the user's functions, which are called as TRL calls a reward."""

import asyncio
import contextlib
import copy
import functools
import inspect
import math
import reprlib
import threading
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onward import usercode
from onward.data.questions import Question
from onward.engine.metrics import StoredMetric
from onward.errors import InputError
from onward.generation.deadline import Overdue, deadline
from onward.generation.interface import Completion, Decoder, Request, Sampling, Watcher
from onward.generation.metrics import BUILT_IN
from onward.usercode import Reference, UserCode, UserCodeError
from onward.usercode.failures import describe, is_library

_TAKEN = ("loss", "mean_token_accuracy", "finished")  # every evaluation has these figures already
_MOST_ROWS_NAMED = 16
_CONTRACT = "Return a list with a number or None for each completion."


class Interrupted(Exception):
    """A stop came while replies were being written or scored. All ranks raise it, and nothing has changed yet."""


class TrainerState(NamedTuple):
    """The fields of transformers' `TrainerState` that a function may read."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0


class Reply(NamedTuple):
    question: Question
    completion: Completion
    text: str


def write_replies(
    decoder: Decoder,
    tokenizer: Any,
    questions: Sequence[Question],
    seeds: Sequence[int],
    sampling: Sampling,
    *,
    should_stop: Callable[[], bool] = bool,
    watcher: Watcher | None = None,
) -> list[Reply]:
    """Raises `Interrupted` after `should_stop`."""
    requests = [Request(question.prompt_ids, seed) for question, seed in zip(questions, seeds, strict=True)]
    completions = decoder.generate(requests, sampling, should_stop=should_stop, watcher=watcher)
    if completions is None:
        raise Interrupted
    replies = []
    for question, completion in zip(questions, completions, strict=True):
        tokens = completion.token_ids[: -1 if completion.finished else None]
        replies.append(Reply(question, completion, tokenizer.decode(tokens, skip_special_tokens=True)))
    return replies


@dataclass
class ReplyScores:
    by_name: dict[str, list[float | None]] = field(default_factory=dict)  # one for each reply
    logged: dict[str, list[float]] = field(default_factory=dict)  # from `log_metric`
    extra_columns: dict[str, list[Any]] = field(default_factory=dict)  # from `log_extra`

    @classmethod
    def joined(cls, parts: Sequence["ReplyScores"]) -> "ReplyScores":
        whole = cls()
        for part in parts:
            for kind, lists in vars(part).items():
                for name, values in lists.items():
                    getattr(whole, kind).setdefault(name, []).extend(values)
        return whole


ModelReward = Callable[[Sequence[Reply], ReplyScores], list[float]]  # which may add to `ReplyScores.logged`


def totals_of(replies: Sequence[Reply], scores: ReplyScores) -> dict[str, StoredMetric]:
    """Each figure's sum and count, `finished` among them. A row that a metric gives None counts for nothing in it."""
    columns: dict[str, Sequence[float | None]] = {**scores.logged, **scores.by_name}
    columns["finished"] = [reply.completion.finished for reply in replies]
    given = {name: [value for value in column if value is not None] for name, column in columns.items()}
    return {name: [float(sum(values)), len(values)] for name, values in given.items()}


class ReplyScorer:
    """`key` is the setting that names the functions, and `taken` the names of the figures that stand beside theirs.

    With a `limit` in seconds, a stop raises `Overdue`. `models` is filled, by name, as they are loaded.
    """

    def __init__(
        self,
        references: Sequence[Reference],
        key: str,
        *,
        decides_result: bool = False,
        limit: float | None = None,
        taken: Collection[str] = (),
        models: Mapping[str, ModelReward] | None = None,
    ) -> None:
        self._key, self._limit, self._taken = key, limit, {*_TAKEN, *taken}
        self._code: dict[str, UserCode | None] = {}
        self._models, self._model_names = models, {one.name for one in references if one.is_model}
        for reference in references:
            if reference.name in self._code or reference.name in self._taken:
                remedy = "Rename its folder." if reference.is_model else "Rename one of the functions."
                raise InputError(f"{key}: two figures would be named {reference.name}.", remedy)
            if reference.is_bare_name and reference.name not in BUILT_IN:
                remedy = f"Use one of {', '.join(BUILT_IN)}, or name a function as file.py:name."
                remedy += "" if models is None else f" For a reward model's folder, write ./{reference.name}."
                raise InputError(f"{key}: there is no built-in metric {reference.name}.", remedy)
            code = usercode.load(reference, key, decides_result=decides_result) if reference.is_code else None
            if code and not callable(code.target):
                raise InputError(f"{key}: {reference.name} is not a function.", "Name one that scores completions.")
            self._code[reference.name] = code

    @property
    def names(self) -> list[str]:
        return list(self._code)

    def check_answers(self, answers: Sequence[str | None]) -> None:
        """Refuses a built-in metric that could score no row."""
        for name in (name for name, code in self._code.items() if code is None and name not in self._model_names):
            if all(answer is None or BUILT_IN[name](answer, answer) is None for answer in answers):
                lack = {"number": "an answer with a number", "json": "an answer in JSON"}.get(name, "an answer")
                remedy = "Give the rows a reply or a field named answer, or use another metric."
                raise InputError(f"{self._key}: {name} can score no row, since none has {lack}.", remedy)

    def __call__(self, replies: Sequence[Reply], state: TrainerState) -> ReplyScores:
        scores = ReplyScores()
        for name, code in self._code.items():
            if name in self._model_names:
                if self._models:  # which are not loaded yet when the functions are tried
                    with deadline(None):
                        scores.by_name[name] = list(self._models[name](replies, scores))
            elif code is None:
                pairs = [(reply.text, reply.question.answer) for reply in replies]
                scores.by_name[name] = [
                    None if answer is None else BUILT_IN[name](text, answer) for text, answer in pairs
                ]
            else:
                scores.by_name[name] = _checked(code, self._result_of(code, replies, state, scores), replies)
                if clashes := sorted(self._taken.intersection(scores.logged)):
                    raise code.fault(f"gave log_metric {clashes[0]}, which onward logs already", "Use another name.")
        return scores

    def _result_of(self, code: UserCode, replies: Sequence[Reply], state: TrainerState, scores: ReplyScores) -> Any:
        failure: UserCodeError | None = None
        try:
            with deadline(self._limit) if self._limit else contextlib.nullcontext():
                try:
                    return _call(code, _arguments(replies, state, scores))
                except UserCodeError as error:
                    failure = error
                    raise UserCodeError(
                        error.cause + _failing_row(error, code, replies, state), error.remedy
                    ) from error
        except Overdue as late:
            if failure:
                raise failure from None
            if late.for_a_stop:
                raise
            what = f"gave no result within {self._limit:g} s, for {_row_in_hand(late, replies)}"
            lines = describe(late).splitlines()[1:]
            raise code.fault("\n".join([what, *lines]), "If it only needs longer, raise reward_timeout.") from None


def _failing_row(error: UserCodeError, code: UserCode, replies: Sequence[Reply], state: TrainerState) -> str:
    """The function was given all replies at once, so it is tried on each alone."""
    for reply in replies if error.__cause__ else ():
        try:
            _call(code, _arguments([reply], state, ReplyScores()))
        except UserCodeError:
            return f"\n  for {described(reply)}"
    return ""


def _row_in_hand(late: Overdue, replies: Sequence[Reply]) -> str:
    """The one whose reply the function's variables held when it was interrupted, or else all that it was given."""
    frames = [frame for frame, _ in traceback.walk_tb(late.__traceback__) if not is_library(frame.f_code.co_filename)]
    held = [value for frame in frames for value in frame.f_locals.values()]
    texts = {id(value) for value in held} | {id(value[0].get("content")) for value in held if _is_one_message(value)}
    found = [reply for reply in replies if len(reply.text) > 1 and id(reply.text) in texts]
    if len(found) == 1:
        return described(found[0])
    return "one of: " + "; ".join(list(dict.fromkeys(reply.question.place for reply in replies))[:_MOST_ROWS_NAMED])


def _is_one_message(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict)


def described(reply: Reply) -> str:
    return f"{reply.question.place or 'a row'}, on the reply {reprlib.repr(reply.text)}"


def _arguments(replies: Sequence[Reply], state: TrainerState, scores: ReplyScores) -> dict[str, Any]:
    """Copies, so that what one function changes reaches no other."""
    questions = [reply.question for reply in replies]
    names = dict.fromkeys(name for question in questions for name in question.columns)
    lists: dict[str, Any] = {name: [question.columns.get(name) for question in questions] for name in names}
    lists["prompts"] = [question.prompt for question in questions]
    lists["completions"] = [
        reply.text if isinstance(reply.question.prompt, str) else [{"role": "assistant", "content": reply.text}]
        for reply in replies
    ]
    lists["completion_ids"] = [reply.completion.token_ids for reply in replies]
    return copy.deepcopy(lists) | {
        "trainer_state": state,
        "log_metric": lambda name, value: scores.logged.setdefault(str(name), []).append(float(value)),
        "log_extra": lambda column, values: scores.extra_columns.setdefault(str(column), []).extend(values),
    }


def _call(code: UserCode, arguments: dict[str, Any]) -> Any:
    parameters = inspect.signature(code.target).parameters
    if not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
        arguments = {name: value for name, value in arguments.items() if name in parameters}
    for name, one in parameters.items():
        if name not in arguments and one.default is one.empty and one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL):
            raise code.fault(f"takes {name}, which is not a column of the rows", "Check the column's name.")
    with code.running():
        result = code.target(**arguments)
        if inspect.iscoroutine(result):
            result = asyncio.run_coroutine_threadsafe(result, _event_loop()).result()
        return list(result) if inspect.isgenerator(result) else result


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the process, since a client that a function keeps belongs to the loop in which it was first used."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="onward-async-functions", daemon=True).start()
    return loop


def _checked(code: UserCode, result: Any, replies: Sequence[Reply]) -> list[float | None]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple):
        raise code.fault(f"returned {reprlib.repr(result)}", _CONTRACT)
    if len(values) != len(replies):
        raise code.fault(f"returned {len(values)} scores for {len(replies)} completions", _CONTRACT)
    for value, reply in zip(values, replies, strict=True):
        if value is not None and not _is_finite_number(value):
            raise code.fault(f"returned {reprlib.repr(value)} for {described(reply)}", _CONTRACT)
    return [None if value is None else float(value) for value in values]


def _is_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False
