"""One file for each task. No other code knows a task by its name."""

from onward.tasks.base import Task
from onward.tasks.classify import Classification
from onward.tasks.lm import LanguageModelling

__all__ = ["TASKS", "Task"]

TASKS: dict[str, type[Task]] = {"lm": LanguageModelling, "classify": Classification}
