"""One file for each task. Other code asks a task what it needs, and never tests its name."""

from onward.settings.schema import Settings
from onward.tasks.base import Task
from onward.tasks.classify import Classification
from onward.tasks.custom_loss import CustomLoss
from onward.tasks.distill import Distillation, OnPolicyDistillation
from onward.tasks.dpo import Dpo
from onward.tasks.grpo import Grpo
from onward.tasks.kto import Kto
from onward.tasks.lm import LanguageModelling
from onward.tasks.reward import Reward

__all__ = ["TASKS", "Task", "task_class"]

TASKS: dict[str, type[Task]] = {
    "lm": LanguageModelling,
    "classify": Classification,
    "dpo": Dpo,
    "kto": Kto,
    "reward": Reward,
    "distill": Distillation,
    "grpo": Grpo,
}


def task_class(settings: Settings) -> type[Task]:
    if settings.on_policy:
        return OnPolicyDistillation
    return CustomLoss if settings.loss_fn else TASKS[settings.task]
