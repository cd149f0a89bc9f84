"""What settings are declared with: a field with its tags, and the base of a group of fields."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

# What a setting affects, beyond what its group says.
Tag = Literal[
    "path",  # it names files, which count by their content and may lie elsewhere on another machine
    "code",  # it names the user's code, which counts by its source and is never taken from a stored run
    "tokens",  # it may give other examples
    "update",  # it reaches only the optimizer's update, so the gradients of a half-done step still hold
    "machine",  # it says where this machine stands in the job, and may differ between the machines
    "memory",  # it decides how much memory the job needs
    "lora",  # it has an effect only with lora_rank
    "length",  # it is one of the alternative ways to give the run's length
    "batch",  # it is one of the alternative ways to give the batch size
    "held_out",  # it is one of the alternative ways to give the evaluation data
]


def setting(default: Any, description: str, *tags: Tag) -> Any:
    return Field(default, description=description, json_schema_extra={"tags": list(tags)})


class SettingsGroup(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, protected_namespaces=())
