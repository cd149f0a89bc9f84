"""What each task adds to the settings. Its loss is in the file of its name in `onward.tasks`."""

from collections.abc import Mapping
from typing import Any, ClassVar


class TaskSettings:
    summary: ClassVar[str]
    keys: ClassVar[tuple[str, ...]] = ()  # the settings that only some tasks take, and this one does
    defaults: ClassVar[Mapping[str, Any]] = {}  # for those of them that the schema leaves open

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
    keys = ("batch_tokens", "loss_fn")

    @classmethod
    def lora_rate_factor(cls, width: int) -> float:
        """Adam's step moves a layer's output in proportion to its width, and 2e-4 is the custom for wide models."""
        return min(5.0, max(1.0, 2048 / width))


class ClassificationSettings(TaskSettings):
    summary = "predicts a row's label"
    keys = ("label_field",)


TASK_SETTINGS: dict[str, type[TaskSettings]] = {"lm": LanguageModellingSettings, "classify": ClassificationSettings}
