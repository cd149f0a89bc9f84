"""The lines that say, at each launch, what was chosen and why."""

from onward import console
from onward.console import counted
from onward.engine.environment import describe_environment
from onward.engine.resume import ResumePoint
from onward.models.dequantized import stored_format
from onward.planner.long_examples import LABELS
from onward.planner.plan import Plan
from onward.planner.sharing import prefixes_line
from onward.recipe import going_on, token_rows, trained_parts
from onward.recipe.build import TrainState
from onward.recipe.inputs import Inputs
from onward.recipe.mix import shares_table, source_shares
from onward.recipe.sampling import step_examples, times_seen
from onward.schedules import Schedule
from onward.settings.schema import Settings


def announce(inputs: Inputs, plan: Plan, train_state: TrainState, schedule: Schedule, ranks: int) -> None:
    settings, choices, reasons = inputs.settings, plan.choices, plan.reasons
    machine = describe_environment(choices.torch_device, ranks)
    trained = sum(master.numel() for master in train_state.weights.masters.values())
    new = f"; randomly initialised: {', '.join(train_state.new_weights)}" if train_state.new_weights else ""
    threads = f", {counted(machine['threads'], 'thread')}" if machine["threads"] else ""
    warmup = counted(schedule.warmup_steps, "step")
    model = f"{settings.model} from scratch" if settings.from_scratch else settings.model
    micro_batches = f"micro-batches of at most {choices.micro_batch_tokens:,} tokens"
    stored = None if settings.from_scratch else stored_format(inputs.model_spec.config)
    lines = [
        ("Model", f"{model}, {trained:,} trainable parameters{new}"),
        *(("Model", note) for note in going_on.notes(settings, inputs.source)),
        *([("Model", f"its {stored} weights are dequantized, and the plan counts them so")] if stored else []),
        *(("Trains", note) for note in trained_parts.notes(train_state.objective.model, settings)),
        *(("Tokens", note) for note in token_rows.notes(inputs.model_spec, inputs.tokenizer, settings)),
        *([("Frozen", f"{frozen.key} is {getattr(settings, frozen.key)}")] if (frozen := inputs.frozen) else []),
        *(("Frozen", f"{one.reference} scores up to {one.limit:,} tokens of a row") for one in inputs.reward_models),
        ("Device", f"{choices.device}: {machine['processor']}{threads} ({reasons['device']})"),
        *([("Ranks", f"{ranks}, {choices.parallel} ({reasons.get('parallel', 'as set')})")] if ranks > 1 else []),
        ("Precision", f"{choices.precision} ({reasons['precision']})"),
        ("Fast path", f"{'on' if choices.fast_path else 'off'} ({reasons['fast_path']})"),
        *([("Recurrent", reasons["recurrent_layers"])] if "recurrent_layers" in reasons else []),
        ("Compile", f"{'on' if choices.compile else 'off'} ({reasons['compile']})"),
        *([("Prefixes", prefixes_line(choices.share_prefixes, reasons))] if "share_prefixes" in reasons else []),
        ("Batches", f"{micro_batches}, {counted(choices.recomputed_blocks, 'block')} recomputed"),
        *((label, reasons[key]) for key, label in LABELS.items() if key in reasons),
        ("Memory", reasons["memory"]),
        *([("Replies", reasons["generation"])] if "generation" in reasons else []),
        *(("Data", note) for note in inputs.data.notes),
        *(("Mix", line) for line in _mix(inputs, schedule)),
        ("Steps", _length(inputs, schedule)),
        ("Optimizer", f"{settings.optimizer}, learning rate {schedule.peak:g}, {schedule.kind}, {warmup} of warm-up"),
    ]
    for label, text in lines:
        console.note(f"{label + ':':<11}{text}")


def note_resharding(point: ResumePoint, settings: Settings, ranks: int) -> None:
    """Quantized state is often quantized anew for other shards, so a user has reason to ask."""
    if settings.optimizer != "adamw_8bit" or point.checkpoint is None or "optimizer" in point.changes:
        return
    if (before := point.checkpoint.manifest()["ranks"]) != ranks:
        console.note(
            f"The 8-bit moments were resharded from {counted(before, 'rank')} to {ranks}, and none of them changed. "
            "Only the order in which gradients are summed differs."
        )


def _mix(inputs: Inputs, schedule: Schedule) -> list[str]:
    return shares_table(source_shares(inputs, schedule.total_steps)) if len(inputs.data.train) > 1 else []


def _length(inputs: Inputs, schedule: Schedule) -> str:
    size, batch = len(inputs.data.source), step_examples(inputs.settings)
    seen = times_seen(inputs, schedule.total_steps)
    times = ", ".join(f"{part.name} {count:.3g} times" for part, count in seen)
    return f"{schedule.total_steps:,}, each with {batch:,} of the {size:,} examples; that goes through {times}"
