"""A job's way to replies, for its evaluations, its callbacks and its task."""

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from onward import console, signals
from onward.data.encoder import Encoder
from onward.data.questions import Question, QuestionMaker, question_to
from onward.engine import rng
from onward.engine.loop import Loop
from onward.engine.seeds import derive_seed
from onward.errors import InputError
from onward.generation.deadline import Overdue
from onward.generation.decoder import ModelDecoder, footprint_of
from onward.generation.interface import Completion, Sampling
from onward.generation.ranks import RankDecoder
from onward.generation.scoring import Interrupted, Reply, ReplyScorer, ReplyScores, TrainerState, write_replies
from onward.planner.decoding import LOCKSTEP
from onward.planner.plan import Plan
from onward.recipe.generation import stop_tokens
from onward.recipe.inputs import Inputs
from onward.settings.inference import DecodingSettings
from onward.settings.load import validated
from onward.tasks.objective import Objective

_TRIED_ROWS = 4


def try_task_on_rows(inputs: Inputs) -> None:
    """With each row's own answer for a reply, so that a faulty reward shows before the model loads."""
    maker, source = QuestionMaker(Encoder(inputs.tokenizer)), inputs.data.source
    places = sorted({len(source) * part // _TRIED_ROWS for part in range(_TRIED_ROWS)})
    replies = []
    for question in filter(None, (maker.of_example(source[place]) for place in places)):
        text = question.answer or "A first try."
        tokens = [*maker.encoder.encode([text])[0], maker.encoder.end_token]
        replies.append(Reply(question, Completion(tokens, [0.0] * len(tokens), finished=True), text))
    with contextlib.suppress(Overdue), rng.preserved():
        inputs.task.check_rows(replies)
    for model, reply in itertools.product(inputs.reward_models, replies):
        model.read(reply)
    signals.leave_if_stopped()


@dataclass
class Generation:
    inputs: Inputs
    plan: Plan
    objective: Objective
    loop: Loop
    has_served_callback: bool = False

    @cached_property
    def questions(self) -> QuestionMaker:
        if self.inputs.tokenizer is None or not self.inputs.model_spec.kind.generates:
            raise InputError("Only a language model with a tokenizer can write replies.", "Leave that call out.")
        return QuestionMaker(Encoder(self.inputs.tokenizer))

    @cached_property
    def greedy(self) -> Sampling:
        stops = stop_tokens(self.inputs, self.inputs.settings, pretokenized=self.inputs.data.pretokenized)
        return Sampling(self.inputs.settings.completion_limit, stop_tokens=stops)

    @property
    def state(self) -> TrainerState:
        return TrainerState(self.loop.boundary().step, self.loop.boundary().total_steps, self.loop.epoch)

    @property
    def needs_all_ranks(self) -> bool:
        return self.plan.decoding.weights != "whole"

    @property
    def _decoder(self) -> RankDecoder:
        def within_root(work: Callable[[], Any]) -> Any:
            return self.objective(None, ask=lambda *_: work())

        own = ModelDecoder(self.objective.model, self.plan.decoding.room, self.plan.choices.fast_path)
        return RankDecoder(own, self.loop.world, self.plan.decoding.weights, within_root)

    def replies(self, questions: Sequence[Question], seeds: Sequence[int], sampling: Sampling) -> list[Reply]:
        """All ranks ask together, and get the same."""
        tokenizer = self.inputs.tokenizer
        return write_replies(self._decoder, tokenizer, questions, seeds, sampling, should_stop=self.loop.should_stop)

    def scores(self, scorer: ReplyScorer, replies: Sequence[Reply], group: int) -> ReplyScores:
        """Each rank scores some whole groups of that size, and all get every score."""
        world = self.loop.world
        first, last = (len(replies) // group * rank // world.size * group for rank in (world.rank, world.rank + 1))

        def score_own() -> ReplyScores | None:
            with contextlib.suppress(Overdue):
                return scorer(replies[first:last], self.state) if first < last else ReplyScores()
            return None

        parts = world.gather_from_all(score_own)
        if None in parts:
            raise Interrupted
        return ReplyScores.joined([part for part in parts if part])

    def texts(self, prompts: Sequence[Any], given: Mapping[str, Any]) -> list[str]:
        """For a callback. Where each rank has the whole model, any of them may ask alone."""
        inputs, step = self.inputs, self.loop.boundary().step
        options = self._options(given)
        questions = [
            question_to(prompt, inputs.settings, self.questions.encoder, inputs.data.forms) for prompt in prompts
        ]
        seeds = [derive_seed(options.seed, "callback", step, number) for number in range(len(questions))]
        sampling = replace(self.greedy, **options.model_dump(exclude={"seed"}))
        self._check_room(max((len(one.prompt_ids) for one in questions), default=0), sampling.max_completion_length)
        if self.plan.decoding.weights == "lockstep" and not self.has_served_callback:
            console.note(f"view.generate: {LOCKSTEP}.")
        self.has_served_callback = True
        decoder = self._decoder if self.needs_all_ranks else self._decoder.decoder
        return [reply.text for reply in write_replies(decoder, inputs.tokenizer, questions, seeds, sampling)]

    def _options(self, given: Mapping[str, Any]) -> DecodingSettings:
        settings, known = self.inputs.settings, DecodingSettings.model_fields
        if unknown := [key for key in given if key not in known]:
            raise InputError(f"view.generate does not take {unknown[0]}.", f"Use: {', '.join(known)}.")
        defaults = {"max_completion_length": settings.completion_limit, "seed": settings.seed}
        options = validated(DecodingSettings, defaults | {key: one for key, one in given.items() if one is not None})
        if not options.temperature and (options.top_p < 1 or options.top_k):
            cause = "view.generate: top_p and top_k have no effect at a temperature of 0."
            raise InputError(cause, "Give a temperature too.")
        return options

    def _check_room(self, prompt: int, completion: int) -> None:
        choices, decoding = self.plan.choices, self.plan.decoding
        config, most = self.inputs.model_spec.config, max(decoding.room, decoding.spare)
        footprint = footprint_of(config, choices.dtype, prompt + completion, fast_path=choices.fast_path)
        if (needed := footprint.bytes_for(1, prompt, completion)) > most:
            raise InputError(
                f"view.generate: a reply of {completion:,} tokens after a prompt of {prompt:,} needs "
                f"{console.format_bytes(needed)}, and memory_budget leaves {console.format_bytes(most)}.",
                "Lower max_completion_length, or shorten the prompt.",
            )
