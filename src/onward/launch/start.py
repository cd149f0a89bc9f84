"""Joins what was built to the run's loop: restores its state, says what was chosen, and gives the trainer."""

from onward.core.examples import Source, count_targets
from onward.core.loop import Loop
from onward.core.split import Split
from onward.core.stream import Stream
from onward.errors import InputError
from onward.launch.export import MODEL
from onward.launch.summary import announce
from onward.logs.trackers import make_trackers
from onward.plan.planner import Plan
from onward.recipe import feed
from onward.recipe.build import Learner
from onward.recipe.inputs import Inputs
from onward.recipe.optimizers import STATE_NAMES
from onward.settings.schema import Settings
from onward.trainer.evaluation import Evaluation
from onward.trainer.progress import ProgressDisplay
from onward.trainer.scaler import LossScaler
from onward.trainer.trainer import Trainer

# The state that an accepted change of a setting makes useless.
_OUTDATED_BY = {"optimizer": STATE_NAMES, "gradient_method": ("directions",), "directions": ("directions",)}


def start_training(loop: Loop, inputs: Inputs, plan: Plan, learner: Learner) -> Trainer:
    settings, choices, keeper = inputs.settings, plan.choices, loop.keeper
    scaler = LossScaler(enabled=choices.precision == "fp16")
    optimizers = learner.optimizers.by_name
    loop.afresh |= {name for key in keeper.changes for name in _OUTDATED_BY.get(key, ())}
    loop.track({MODEL: learner.weights.stored, **optimizers, "scaler": scaler, **learner.method.pending})
    learner.weights.refresh()
    learner.optimizers.reconfigure()

    def split_for(source: Source) -> Split:
        return feed.pass_split(settings, source, choices.micro_batch_tokens)

    evaluation = Evaluation(inputs.data.evaluation, split_for, learner.objective, choices.torch_device, loop.world)
    _check_metric(settings, evaluation)
    steps = feed.total_steps(inputs, loop.clock.step, loop.cursor.position, loop.journal.totals.get("total_tokens", 0))
    schedule = feed.rate_schedule(settings, steps)
    announce(inputs, plan, learner, schedule, loop.world.size)
    trackers = make_trackers(
        settings.report_to, keeper.folder, keeper.record.id, settings.run_name, keeper.record.settings
    )
    loop.observers += [ProgressDisplay(steps), *trackers]
    loop.doubts += [] if choices.deterministic else ["deterministic is false"]
    source, batch = inputs.data.source, feed.step_examples(settings)
    loop.begin(
        Stream(source, feed.example_order(inputs), batch, split_for(source), learner.objective.collate, count_targets),
        steps,
    )
    return Trainer(
        loop,
        learner.method,
        learner.optimizers,
        schedule,
        scaler,
        settings.max_grad_norm,
        evaluation,
        choices.torch_device,
        learner.objective.collate([source[0]]),
    )


def _check_metric(settings: Settings, evaluation: Evaluation) -> None:
    if settings.best_metric not in ("eval_loss", *evaluation.keys()):
        remedy = (
            f"Use one of: {', '.join(evaluation.keys())}." if evaluation.sets else "Give eval_data or eval_fraction."
        )
        raise InputError(f"metric_for_best_model: no evaluation gives {settings.best_metric}.", remedy)
