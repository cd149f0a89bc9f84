"""What each task adds to the settings. Its loss is in the file of its name in `onward.tasks`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from onward.errors import InputError

if TYPE_CHECKING:
    from onward.settings.schema import Settings


class TaskSettings:
    summary: ClassVar[str]
    keys: ClassVar[tuple[str, ...]] = ()  # the settings that only some tasks take, and this one does
    defaults: ClassVar[Mapping[str, Any]] = {}  # for those of them that the schema leaves open
    loss_types: ClassVar[tuple[str, ...]] = ()
    has_dropout: ClassVar[bool] = True
    metric: ClassVar[str] = "eval_loss"  # that picks the best checkpoint

    @classmethod
    def check(cls, settings: "Settings") -> None:
        """Refuses what this task cannot train."""
        if settings.loss_type and settings.loss_type not in cls.loss_types:
            cause = f"task: {settings.task} has no loss_type {settings.loss_type}."
            raise InputError(cause, f"Use one of: {', '.join(cls.loss_types)}.")
        if settings.lora_dropout and not cls.has_dropout:
            raise InputError(
                f"lora_dropout has no effect, since task: {settings.task} has no dropout.", "Leave it out."
            )

    @classmethod
    def learning_rate(cls, *, from_scratch: bool, with_lora: bool) -> float:
        if from_scratch:
            return 1e-3
        return 2e-4 if with_lora else 2e-5

    @classmethod
    def lora_rate_factor(cls, width: int) -> float:
        """What the default learning rate with LoRA is multiplied by, for a model of this hidden size."""
        return 1.0


class LanguageModellingSettings(TaskSettings):
    summary = "predicts the next token"
    keys = ("batch_tokens", "loss_fn", "eval_metrics")

    @classmethod
    def lora_rate_factor(cls, width: int) -> float:
        """Adam's step moves a layer's output in proportion to its width, and 2e-4 is the custom for wide models."""
        return min(5.0, max(1.0, 2048 / width))


class ClassificationSettings(TaskSettings):
    summary = "predicts a row's label"
    keys = ("label_field",)


class GrpoSettings(TaskSettings):
    summary = "learns from the rewards of its own replies"
    keys = (
        *("reward_funcs", "reward_weights", "reward_timeout", "scale_rewards", "num_generations", "num_iterations"),
        *("temperature", "top_p", "top_k", "mask_truncated_completions"),
        *("loss_type", "beta", "epsilon", "epsilon_high", "eval_metrics"),
    )
    defaults: ClassVar = {"loss_type": "dapo", "beta": 0.0, "temperature": 1.0, "max_completion_length": 512}
    loss_types = ("dapo", "grpo", "dr_grpo")
    has_dropout = False
    metric = "eval_reward"

    @classmethod
    def learning_rate(cls, *, from_scratch: bool, with_lora: bool) -> float:
        if from_scratch:
            return 1e-3
        return 1e-5 if with_lora else 1e-6

    @classmethod
    def check(cls, settings: "Settings") -> None:
        super().check(settings)
        functions, weights = len(settings.reward_funcs), len(settings.reward_weights)
        if not functions:
            raise InputError("task: grpo needs reward_funcs.", "Name a function as file.py:name, or exact_match.")
        if weights not in (0, functions):
            raise InputError(f"There are {weights} reward_weights for {functions} reward_funcs.", "Give one for each.")
        if settings.num_generations < 2:
            raise InputError("With num_generations 1, no reply has another to be compared with.", "Use 2 or more.")
        if settings.max_train_tokens:
            cause = "max_train_tokens cannot give the run's length, since its replies are not known beforehand."
            raise InputError(cause, "Use max_steps or num_train_epochs.")


TASK_SETTINGS: dict[str, type[TaskSettings]] = {
    "lm": LanguageModellingSettings,
    "classify": ClassificationSettings,
    "grpo": GrpoSettings,
}
