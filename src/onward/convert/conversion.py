"""One config on its way over: the old keys, and what has become of each."""

import math
import reprlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onward.settings.schema import Settings

OFF = "Empty, or turned off."
UNUSED = "Without effect beside the job's other settings."


@dataclass
class ConfigLine:
    """A setting of the new config, or an entry of its data."""

    value: Any
    origin: str = ""
    todo: str = ""  # what the user has to fill in or check


@dataclass
class Conversion:
    """Reading an old key settles nothing. One that is never written, spared or noted ends as a refusal."""

    peer: str
    old: dict[str, Any]
    source: Path
    target: Path
    gpus: int | None = None  # as the user gave it
    lines: dict[str, ConfigLine] = field(default_factory=dict)
    entries: dict[str, list[ConfigLine]] = field(default_factory=dict)  # of data and eval_data
    files: dict[Path, str] = field(default_factory=dict)  # to write beside the config
    spared: dict[str, list[str]] = field(default_factory=dict)  # the old keys, by the reason
    differences: dict[str, list[str]] = field(default_factory=dict)
    refusals: dict[str, list[str]] = field(default_factory=dict)
    settled: set[str] = field(default_factory=set)
    asked: set[str] = field(default_factory=set)  # the keys that were looked for, among which a misspelt one may be

    def get(self, key: str, default: Any = None) -> Any:
        self.asked.add(key)
        value = self.old.get(key)
        return default if value is None else value

    def has(self, *keys: str) -> bool:
        return any(self.get(key) is not None for key in keys)

    def first(self, *keys: str) -> str:
        """Of the spellings that a key has had, the one that the config uses."""
        return next((key for key in keys if self.has(key)), keys[0])

    def number(self, key: str, default: Any = None) -> Any:
        """YAML reads `2e-5` as text, and the trainers make a number of it."""
        value = self.get(key)
        if value is None:
            return default
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number):
            return self._mistyped(key, "a number", default)
        return int(number) if number.is_integer() else number

    def count(self, key: str, default: Any = None) -> Any:
        number = self.number(key, default)
        if number is None or (isinstance(number, int) and number > 0):
            return number
        return self._mistyped(key, "a whole number above 0", default)

    def text(self, key: str, default: Any = None) -> Any:
        value = self.get(key)
        if isinstance(value, list | dict):
            return self._mistyped(key, "one value", default)
        if isinstance(value, bool):
            return "yes" if value else "no"  # as it was most likely typed
        return default if value in (None, "") else str(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if str(value).lower() not in ("true", "false", "1", "0"):
            return bool(self._mistyped(key, "true or false", default))
        return str(value).lower() in ("true", "1")

    def names(self, key: str) -> list[str]:
        """A list, or text with commas."""
        value = self.get(key, [])
        parts = value if isinstance(value, list) else [part.strip() for part in str(value).split(",")]
        if any(isinstance(part, list | dict) for part in (*parts, *([] if isinstance(value, list) else [value]))):
            return list(self._mistyped(key, "a list of names", []))
        return [str(part) for part in parts if part != ""]

    def _mistyped(self, key: str, expected: str, default: Any) -> Any:
        self.refuse(f"It should be {expected}, and is {reprlib.repr(self.old[key])}.", key)
        return default

    def expand(self, key: str) -> None:
        """Puts a section's keys in its place, as `section.key`, so that each has to be settled."""
        if isinstance(self.get(key), dict) and self.old[key]:
            self.old |= {f"{key}.{name}": value for name, value in self.old.pop(key).items()}

    def sections(self, key: str) -> list[str]:
        """Expands a list of sections, and gives their prefixes. Text alone stands for a section's `path`."""
        if not self.get(key):
            return []
        value = self.old.pop(key)
        items = value if isinstance(value, list) else [value]
        for number, item in enumerate(items):
            keys = item if isinstance(item, dict) else {"path": item}
            self.old |= {f"{key}[{number}].{name}": one for name, one in keys.items()}
        return [f"{key}[{number}]." for number in range(len(items))]

    def starting(self, *prefixes: str) -> list[str]:
        return [key for key in self.old if key.startswith(prefixes)]

    def value_of(self, setting: str) -> Any:
        return self.lines[setting].value if setting in self.lines else None

    def write(self, setting: str, value: Any, *keys: str, how: str = "", todo: str = "") -> None:
        """`keys` are the old ones that it comes from. With none of them in the config, it is the peer's default."""
        given = self._settle(keys)
        is_default = value is None or value == Settings.model_fields[setting].default
        if not given and not todo and is_default:
            return
        origin = ", ".join(given) or ("" if todo else f"{self.peer}'s default")
        origin = "" if given == [setting] and not how else origin
        self.lines[setting] = ConfigLine(value, ": ".join(filter(None, [origin, how])), todo)

    def copy_number(self, setting: str, key: str, default: Any = None) -> None:
        self.write(setting, self.number(key, default), key)

    def copy_text(self, setting: str, key: str) -> None:
        if self.text(key):
            self.write(setting, self.text(key), key)
        else:
            self.spare(OFF, key)

    def copy_flag(self, setting: str, key: str) -> None:
        if self.flag(key):
            self.write(setting, True, key)
        else:
            self.spare(OFF, key)

    def add_entry(self, setting: str, entry: dict[str, Any], *keys: str, todo: str = "") -> None:
        entry = {key: value for key, value in entry.items() if value is not None}
        self.entries.setdefault(setting, []).append(ConfigLine(entry, ", ".join(self._settle(keys)), todo))

    def spare(self, reason: str, *keys: str) -> None:
        """For keys that are not needed. Those that are settled already stay as they are."""
        if given := self._settle(tuple(key for key in keys if key not in self.settled)):
            self.spared.setdefault(reason, []).extend(given)

    def differs(self, difference: str, *keys: str) -> None:
        """For the same job done in another way."""
        self.differences.setdefault(difference, []).extend(self._settle(keys))

    def refuse(self, reason: str, *keys: str) -> None:
        self.refusals.setdefault(reason, []).extend(self._settle(keys))

    def _settle(self, keys: tuple[str, ...]) -> list[str]:
        given = [key for key in dict.fromkeys(keys) if self.has(key)]
        self.settled.update(given)
        return given

    @property
    def evaluates(self) -> bool:
        return "eval_data" in self.entries or "eval_data" in self.lines or "eval_fraction" in self.lines
