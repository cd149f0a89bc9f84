"""How a setting names code. Making a reference runs nothing, so stored settings are safe to read."""

import functools
import os
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

SPELLINGS = "file.py:name or package.module:name"


@dataclass(frozen=True)
class Reference:
    text: str  # what a run stores: `file.py:name`, `package.module:name`, a built-in's name, or `<name>` for an object
    given: Any = field(default=None, hash=False)  # the object itself, from Python

    @classmethod
    def of(cls, value: Any) -> "Reference":
        """Raises ValueError, with advice, for what cannot be code."""
        if isinstance(value, Reference):
            return value
        if isinstance(value, str | os.PathLike):
            return cls._from_text(str(value).strip())
        if isinstance(value, int | float | bytes | list | tuple | dict):
            raise ValueError(f"write {SPELLINGS}")
        return cls(f"<{_name_of(value)}>", value)

    @classmethod
    def of_reward(cls, value: Any) -> "Reference":
        """As `of`, or a model's folder or Hub name."""
        if hasattr(value, "save_pretrained"):
            raise ValueError("a resume could not load that object again, so save the model and give its folder")
        if isinstance(value, os.PathLike) and os.fspath(value).isidentifier():  # a Path drops its leading ./
            return cls(f"./{os.fspath(value)}")
        if isinstance(value, str | os.PathLike) and (model := cls(str(value).strip())).is_model:
            return model
        try:
            return cls.of(value)
        except ValueError:
            raise ValueError(f"write {SPELLINGS}, or a reward model's folder with a slash in it") from None

    @classmethod
    def _from_text(cls, text: str) -> "Reference":
        reference = cls(text)
        if text.startswith("<") and text.endswith(">"):
            return reference
        is_module = all(part.isidentifier() for part in reference.place.split("."))
        has_place = reference.place.endswith(".py") or is_module
        if not (reference.name.isidentifier() and (has_place or reference.is_bare_name)):
            raise ValueError(f"write {SPELLINGS}")
        return reference

    @property
    def place(self) -> str:
        return self.text.rpartition(":")[0]

    @property
    def name(self) -> str:
        if self.is_model:
            path = PurePath(self.text)
            return (path.name == "final" and path.parent.name) or path.name or "model"
        return self.text.rpartition(":")[2].strip("<>")

    @property
    def is_bare_name(self) -> bool:
        """Such as `exact_match`. Whoever reads the setting knows its built-in names."""
        return self.text.isidentifier()

    @property
    def is_model(self) -> bool:
        """Such as `runs/reward`. The text alone decides, so that what a setting means does not depend on the disk."""
        _, slash, last = self.text.rpartition("/")
        return bool(slash) and self.given is None and ":" not in last and not last.endswith(".py")

    @property
    def is_code(self) -> bool:
        return not (self.is_bare_name or self.is_model)

    def __str__(self) -> str:
        return self.text


def _name_of(value: Any) -> str:
    while isinstance(value, functools.partial) and not hasattr(value, "__name__"):
        value = value.func
    return str(getattr(value, "__name__", type(value).__name__)).strip("<>")
