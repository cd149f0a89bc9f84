"""Whether a run has given a model that works. One that has not is never called complete."""

from collections.abc import Sequence
from pathlib import Path

from onward.checkpoint.manifest import list_checkpoints
from onward.errors import OnwardError
from onward.logs.entry import LogEntry
from onward.report.wording import NO_SPREAD_REMEDY


def made_an_update(entries: Sequence[LogEntry], *, at_any_learning_rate: bool) -> bool:
    """Whether a logged step changed the weights. A step that is skipped for a fault has an entry of its own."""
    earlier = 0
    for entry in (entry for entry in entries if not entry.is_evaluation):
        values, steps, earlier = entry.values, entry.step - earlier, entry.step
        skipped = sum(values.get(key) or 0 for key in ("skipped_steps", "loss_scale_backoffs"))
        moved = values.get("grad_norm") != 0 and (at_any_learning_rate or values.get("learning_rate") != 0)
        if steps > skipped and moved:
            return True
    return False


def check_samples(entries: Sequence[LogEntry], step: int, *, masks_truncated: bool) -> None:
    """Weight decay or a KL term may move the weights of a run whose rewards have taught nothing."""
    sampled = [entry.values for entry in entries if "frac_reward_zero_std" in entry.values]
    if not sampled or sampled[-1]["step"] != step:
        return
    if all(values["frac_reward_zero_std"] == 1 for values in sampled):
        if all(values.get("reward") is None for values in sampled):
            cause, remedy = "the reward functions returned only None", "Return a number for each reply that counts."
        else:
            cause, remedy = "the replies to a prompt always got the same reward", NO_SPREAD_REMEDY
        raise OnwardError(
            f"No group ever had a spread of reward in the run's {step} steps: {cause}. There is no trained model.",
            remedy,
        )
    if masks_truncated and all(values.get("completions/clipped_ratio") == 1 for values in sampled):
        raise OnwardError(
            f"Every reply in the run's {step} steps hit max_completion_length, and mask_truncated_completions left it "
            "out. There is no trained model.",
            "Raise max_completion_length, or fine-tune the model until its replies stop.",
        )


def no_update(step: int) -> OnwardError:
    return OnwardError(
        f"None of the run's {step} steps changed the weights: each was skipped, or had a learning rate or a gradient "
        "of 0. There is no trained model, and no good checkpoint.",
        "Train for more steps than the warm-up and the back-offs of fp16 take, or use precision bf16 or fp32.",
    )


def broken_model(cause: str, folder: Path, last_finite_step: int) -> OnwardError:
    """A checkpoint is known to be good once a later step has had a finite loss and gradient."""
    checkpoints = list_checkpoints(folder)
    good = [checkpoint for checkpoint in checkpoints if checkpoint.step < last_finite_step]
    remedy = "Lower learning_rate, or use precision bf16 or fp32"
    if not good:
        return OnwardError(f"{cause} There is no good checkpoint.", f"{remedy}, and start afresh.")
    way = "and resume with --allow-changes"
    if good[-1] != checkpoints[-1]:
        way = "and branch from it with --resume-from-checkpoint, --allow-changes and a new --output-dir"
    return OnwardError(f"{cause} The last good checkpoint is {good[-1].path}.", f"{remedy}, {way}.")
