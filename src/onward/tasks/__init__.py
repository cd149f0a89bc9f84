"""One file for each task. No other code knows a task by its name."""

from onward.settings.schema import Settings
from onward.tasks.base import Task
from onward.tasks.classify import Classification
from onward.tasks.custom_loss import CustomLoss
from onward.tasks.grpo import Grpo
from onward.tasks.lm import LanguageModelling

__all__ = ["TASKS", "Task", "task_class"]

TASKS: dict[str, type[Task]] = {"lm": LanguageModelling, "classify": Classification, "grpo": Grpo}


def task_class(settings: Settings) -> type[Task]:
    return CustomLoss if settings.loss_fn else TASKS[settings.task]
