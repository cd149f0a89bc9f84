"""The user's callbacks: what they see of a run, what they may ask of it, and their state in its checkpoints."""

import copy
import inspect
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any

from onward import console
from onward.checkpoint.serialization import StateEncoder
from onward.checksums import new_checksum
from onward.engine.loop import Loop
from onward.engine.metrics_logger import OWN_NAMES
from onward.errors import InputError
from onward.settings.code import load_code
from onward.settings.schema import Settings
from onward.train.generation import Generation
from onward.usercode import UserCode, UserCodeError

KEY = "callbacks"  # of the setting, and of their state in a checkpoint
STEP_END, EVALUATE = EVENTS = ("on_step_end", "on_evaluate")
_CONTRACT = "A callback is an object or a class with on_step_end(self, view), on_evaluate(self, view) or both."

Figures = Mapping[str, float | None]


@dataclass
class _Requests:
    """They take effect once every callback has returned on every rank."""

    values: dict[str, float] = field(default_factory=dict)
    save: bool = False
    finish: bool = False


class View:
    """What a callback is given. It is valid during that call."""

    def __init__(self, callbacks: "Callbacks", metrics: Figures, requests: _Requests) -> None:
        loop = callbacks.loop
        self.step: int = loop.boundary().step
        self.total_steps: int = loop.boundary().total_steps
        self.metrics: Figures = MappingProxyType({**metrics, **requests.values})
        self.rank: int = loop.world.rank
        self.world_size: int = loop.world.size
        self.output_dir: Path = loop.directory.path
        self._callbacks, self._requests, self._taken = callbacks, requests, {*OWN_NAMES, *metrics}

    def log(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Add numbers to this step's entry in the log, or to its evaluation's. The first rank's values count."""
        for name, value in {**(values or {}), **more}.items():
            if not (isinstance(name, str) and name and name.isprintable()):
                raise InputError(f"view.log cannot take {name!r} as a name.", "Use plain text.")
            if name in self._taken:
                raise InputError(f"view.log cannot take {name}, which the run logs already.", "Use another name.")
            number = value.item() if getattr(value, "shape", None) in ((), (1,)) else value
            if isinstance(number, numbers.Real):
                self._requests.values[name] = float(number)
            elif number is not None:
                raise InputError(f"view.log cannot take a {type(value).__name__} as {name}.", "Log single numbers.")

    def generate(self, prompts: Any, **options: Any) -> Any:
        """The model's reply to a text or a list of messages, or its replies to a list of those, as text.

        The options are `max_completion_length`, `temperature`, `top_p`, `top_k` and `seed`.
        """
        generation = self._callbacks.generation
        if isinstance(prompts, Mapping) or not isinstance(prompts, Iterable):
            remedy = "Give a text, a list of messages, or a list of those."
            raise InputError(f"view.generate cannot take a {type(prompts).__name__}.", remedy)
        prompts = prompts if isinstance(prompts, str) else list(prompts)
        is_one = isinstance(prompts, str) or (bool(prompts) and isinstance(prompts[0], Mapping))
        if generation.needs_all_ranks:
            self._callbacks.meet(f"view.generate({new_checksum(ascii((prompts, options)).encode()).hexdigest()[:8]})")
        texts = generation.texts([prompts] if is_one else prompts, options)
        return texts[0] if is_one else texts

    def save(self) -> None:
        """Save a checkpoint at the end of this step."""
        self._requests.save = True

    def finish(self) -> None:
        """Make this the last step. The run is evaluated and saved, and is then complete."""
        self._requests.finish = True


def load_callbacks(settings: Settings) -> list[UserCode]:
    callbacks = [load_code(reference, KEY) for reference in settings.callbacks]
    for callback in callbacks:
        _check(callback)
    return callbacks


def _check(callback: UserCode) -> None:
    target, title = callback.target, f"{KEY}: {callback.name}"
    if not any(hasattr(target, event) for event in EVENTS):
        raise InputError(f"{title} has neither {STEP_END} nor {EVALUATE}.", _CONTRACT)
    for event in (event for event in EVENTS if hasattr(target, event)):
        try:
            inspect.signature(getattr(target, event)).bind("view")
        except TypeError:
            cause = f"{title}.{event} cannot be called with the view alone."
            raise InputError(cause, f"{_CONTRACT} One that was written for Trainer has to be adapted.") from None
    methods = [name for name in dir(target) if name.startswith("on_") and callable(getattr(target, name))]
    if unused := [name for name in methods if name not in EVENTS]:
        raise InputError(f"{title} has {', '.join(unused)}, which onward would never call.", _CONTRACT)
    if hasattr(target, "state_dict") != hasattr(target, "load_state_dict"):
        raise InputError(f"{title} has only one of state_dict and load_state_dict.", "Give it both, or neither.")


class Callbacks:
    """Calls them in their order, on every rank.

    A checkpoint holds their state as it was after the last event that all of them came through, so an event that
    raised is repeated from a clean start.
    """

    def __init__(self, callbacks: Sequence[UserCode], loop: Loop, generation: Generation) -> None:
        self.loop, self.generation, self._callbacks = loop, generation, callbacks
        self._stateful: dict[str, UserCode] = {}
        for callback in callbacks:
            if hasattr(callback.target, "state_dict"):
                name = type(callback.target).__name__
                count = sum(other.partition("#")[0] == name for other in self._stateful)
                self._stateful[f"{name}#{count + 1}" if count else name] = callback
        self._states = loop.world.on_all(self._copy_states)
        self._agreed_failure: UserCodeError | None = None

    @property
    def are_given(self) -> bool:
        return bool(self._callbacks)

    def have(self, event: str) -> bool:
        return any(hasattr(callback.target, event) for callback in self._callbacks)

    def track(self) -> None:
        """Restores their state. One without any may come and go between launches."""
        stored = self.loop.stored_state(KEY, {})
        if stored is not None and (changed := sorted(set(stored) ^ set(self._stateful))):
            what = "; ".join(f"{name} {'is gone' if name in stored else 'has no state there'}" for name in changed)
            if KEY not in self.loop.options.allow_changes:
                raise InputError(
                    f"The callbacks that have a state are not those of the checkpoint: {what}.",
                    f"Put them back, or accept the change with allow_changes: --allow-changes {KEY}.",
                )
            console.note(f"Accepted by allow_changes: {KEY}: {what}.")
        if self._stateful:
            self.loop.world.on_all(lambda: self.loop.track({KEY: self}))

    def state_dict(self) -> dict[str, Any]:
        return self._states

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        for name, callback in self._stateful.items():
            if name in states:
                with callback.running():
                    callback.target.load_state_dict(states[name])
        self._states = self._copy_states()

    def _copy_states(self) -> dict[str, Any]:
        states = {}
        for name, callback in self._stateful.items():
            with callback.running():
                states[name] = copy.deepcopy(callback.target.state_dict())
                StateEncoder().encode(states[name], f"{name}.state_dict()")
        return states

    def on_step_end(self) -> None:
        if self.have(STEP_END):
            logger = self.loop.metrics_logger
            values = self._call(STEP_END, logger.step_values())
            logger.add(values, targets=self.loop.world.is_first)

    def on_evaluate(self, figures: Figures, check: Callable[[Figures], None]) -> Figures:
        """Adds what they log to the figures. `check` sees the result, and may fail the event as a callback can."""
        if not self.have(EVALUATE):
            check(figures)
            return figures
        return {**figures, **self._call(EVALUATE, figures, lambda values: check({**figures, **values}))}

    def _call(self, event: str, metrics: Figures, check: Callable[[Figures], None] = lambda values: None) -> Figures:
        requests, states, failure = _Requests(), self._states, None
        try:
            with self.loop.observing():
                for callback in self._callbacks:
                    if hasattr(callback.target, event):
                        with callback.running():
                            getattr(callback.target, event)(View(self, metrics, requests))
                states = self._copy_states()
        except UserCodeError as error:
            failure = error
        self.meet(f"the end of {event}", failure)
        of_ranks = self.loop.world.gather(requests)
        check(of_ranks[0].values)
        self._states = states
        if any(one.save for one in of_ranks):
            self.loop.request_save()
        if any(one.finish for one in of_ranks) and not self.loop.clock.finished:
            console.note(f"A callback has finished the run at step {self.loop.boundary().step}.")
            self.loop.finish()
        return of_ranks[0].values

    def meet(self, place: str, failure: UserCodeError | None = None) -> None:
        """Raises on all ranks if a callback has failed on any, or if they are not all at this place.

        A method of the view that needs every rank calls this first, so that it never waits for one that has left.
        """

        def check() -> None:
            if failure:
                raise failure
            if len(set(places)) > 1 and None not in places:
                where = ", ".join(f"rank {rank} is at {its_place}" for rank, its_place in enumerate(places))
                raise UserCodeError(f"{KEY}: the ranks have parted ways: {where}.", "Make the same calls on all ranks.")

        if self._agreed_failure:  # the other ranks have left already
            raise self._agreed_failure
        places = self.loop.world.gather(None if failure else place)
        try:
            self.loop.world.on_all(check)
        except UserCodeError as error:
            self._agreed_failure = error
            raise
