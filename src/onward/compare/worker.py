"""What a comparison's child processes do."""

from pathlib import Path
from typing import Any

from onward import console, signals
from onward.checkpoint.run_record import read_record
from onward.compare.measuring import Measuring
from onward.errors import InputError
from onward.planner.plan import make_plan
from onward.recipe.build import build
from onward.recipe.inputs import give_frozen_model, load_inputs
from onward.settings.schema import Settings
from onward.train.job import open_job
from onward.train.ranks import joined_world
from onward.usercode import Reference


def prepare(trials: list[dict[str, Any]], started: float) -> dict[str, Any]:
    """Checks every trial before any takes a step. Returns which are complete, and one micro-batch size for all.

    Micro-batches of different sizes would draw other dropout masks, and would blur the difference in memory.
    """
    every = [Settings.model_validate(trial) for trial in trials]
    with console.silenced():  # each trial says the same again
        complete = [_is_complete(settings, started) for settings in every]
        kinds = {(settings.gradient_method, settings.activation_checkpointing): settings for settings in every}
        tokens = None if all(complete) else min(map(_planned_micro_batch_tokens, kinds.values()))
    return {"complete": complete, "micro_batch_tokens": tokens}


def _is_complete(settings: Settings, started: float) -> bool:
    record = read_record(Path(settings.output_dir))
    if record is None or record.status != "complete":
        return False
    with open_job(settings, started) as job:  # which refuses other settings or data
        return job is None


def _planned_micro_batch_tokens(settings: Settings) -> int:
    signals.leave_if_stopped()
    with joined_world(settings) as world:
        inputs = load_inputs(settings)
        try:
            choices = make_plan(inputs, world.size).choices
        except InputError as error:
            raise InputError(f"{settings.run_name}: {error.cause}", error.remedy) from None
        if settings.gradient_method == "fmad":  # building it tries the model's forward-mode rules
            give_frozen_model(inputs, choices)
            build(inputs.model_spec, inputs.task, choices, world)
    return choices.micro_batch_tokens


def train(trial: dict[str, Any], started: float, with_cosine: bool) -> None:
    settings, measuring = Settings.model_validate(trial), Measuring(with_cosine)
    settings = settings.model_copy(update={"callbacks": (Reference.of(measuring), *settings.callbacks)})
    with open_job(settings, started) as job:
        if job is not None:
            measuring.job = job
            job.trainer.train()
            job.finish()
