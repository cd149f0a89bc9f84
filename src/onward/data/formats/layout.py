"""Which of a row's fields fill which roles of its format, and what the row's other fields say about it."""

import re
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

from onward.data.chat.messages import role_of
from onward.data.formats.catalogue import ALPACA, CHAT, COMPLETIONS, PAIR, PROMPT, TEXT, WITH_PROMPTS
from onward.data.formats.exchanges import CHAT_ROLES
from onward.data.formats.preferences import ONLY_CHOSEN
from onward.data.formats.records import Context, DatasetFormat, Record
from onward.data.rows import BadRow, SkipRow, folded
from onward.data.values import as_list, as_number, as_text, has_content, is_empty, json_in_cell

Fields = Mapping[str, Any]
Named = Mapping[str, tuple[str, ...]]  # the fields for each role

_MEDIA = frozenset(
    f"{medium}{ending}" for medium in ("image", "video", "audio") for ending in ("", "s", "_url", "_path")
)
_EMPTY_IMAGE = re.compile(r"\[?\{'bytes': (None|b''), 'path': (None|'')\}\]?")  # as pandas writes it into a cell
_WEIGHTS = frozenset(("weight", "sample_weight", "loss_weight", "loss_scale"))
_SWITCHES = frozenset(("loss", "train"))  # any other value than true or false is a measurement, or a split's name
_LABELS = frozenset(("label", "kto_tag"))
_VERDICTS = {
    **dict.fromkeys(("yes", "good", "desirable", "chosen", "accepted", "preferred", "correct"), True),
    **dict.fromkeys(("no", "bad", "undesirable", "rejected", "non-preferred", "incorrect"), False),
}
_NUMBER_VERDICTS = {1.0: True, 0.0: False, -1.0: False}
_CHOICES = frozenset(("choices", "options"))
_BETTER_REPLIES = frozenset(("reflection", "corrected", "revision"))
_WORKINGS = frozenset(("solution", "explanation"))
# Who names a field has said what fills its place, so these roles then add nothing to it.
_SET_ASIDE = {
    "prompt": ("instruction", "context", "input", "messages"),
    "completion": ("reasoning", "rejected"),
    "messages": ("instruction", "context", "input", "prompt", "reasoning", "rejected"),
}
_ONE_FIELD_ROLES = ("system", "tools", "history", "reasoning")

WATCHED_FIELDS = _MEDIA | _WEIGHTS | _SWITCHES | _LABELS | _CHOICES | _BETTER_REPLIES | _WORKINGS


class RowLayout:
    """A format, for the rows that have the same fields and leave the same of them empty."""

    def __init__(
        self,
        shape: DatasetFormat,
        fields: Named,
        names: Collection[str],
        filled: Collection[str],
        named: Collection[str],
    ) -> None:
        self.shape, self.fields = shape, fields
        self.required = [name for group in fields.values() for name in group]
        self.blank = not any(name in filled for name in self.required)
        self.used = set(self.required)

        set_aside = {role: key for key in named for role in _SET_ASIDE.get(key, ()) if shape in WITH_PROMPTS}
        self._optional: dict[str, list[str]] = {}
        self._left_out: dict[str, str] = {}
        for role, usual in shape.optional.items():
            found = [name for one in usual for name in names if folded(name) == one and name not in self.required]
            if role in set_aside and role not in fields:
                self._left_out |= {name: set_aside[role] for name in found if name in filled and role != "rejected"}
            elif role not in fields:
                self.used.update(found)
                self._optional[role] = [name for name in found if name in filled]
        self._absent = dict.fromkeys(shape.optional)
        self._optional = {role: found for role, found in self._optional.items() if found}

        others = {name: folded(name) for name in names if name in filled and name not in self.used}
        supervised = shape.kind == "supervised"
        self._media = [name for name, key in others.items() if key in _MEDIA and supervised]
        self.marks = [name for name, key in others.items() if key in _WEIGHTS | _SWITCHES]
        if supervised and shape is not PAIR:
            self.marks += [name for name, key in others.items() if key in _LABELS]
        self._unplaced = [name for name, key in others.items() if key in self._unplaced_fields(named)]

        self.prompt_fields = self._prompt_fields()
        roles = [role for role in CHAT_ROLES if role not in set_aside] if shape in (PROMPT, PAIR) else []
        # Where some row has one of these, the file's plain prompts are chats.
        self.chat_fields = frozenset(name for role in roles for name in shape.optional.get(role, ()))
        if shape is PROMPT and not named and folded(fields["prompt"][0]) == "input":
            self.chat_fields |= {"instruction"}

    def _prompt_fields(self) -> list[str]:
        if self.shape not in (PROMPT, ALPACA):
            return []
        own = self.fields.get("prompt") or self.fields["instruction"]
        return [*own, *self._optional.get("instruction", ()), *self._optional.get("input", ())]

    def _unplaced_fields(self, named: Collection[str]) -> set[str]:
        """Those that bear on the example and have no place in it. They pass only where they repeat a part of it."""
        if self.shape is TEXT:
            return set() if named else {*COMPLETIONS, "instruction", "system", "system_prompt", "segments"}
        if self.shape not in WITH_PROMPTS:
            return set()
        fields: set[str] = set()
        if "prompt" not in named and "messages" not in named:
            fields |= _CHOICES
        if self.shape is CHAT:
            fields |= {*COMPLETIONS, "chosen"}
        elif self.shape is not PAIR and "completion" not in named:
            fields |= _BETTER_REPLIES
            if "answer" in map(folded, self.required):
                fields |= _WORKINGS
        return fields

    def verdict(self, name: str, row: Fields) -> bool | None:
        """Whether a field of `marks` has the row learnt. None where its value shows it to be about something else."""
        value, key = row[name], folded(name)
        number = as_number(value)
        if key in _LABELS:
            verdict = _VERDICTS.get(folded(value)) if number is None else _NUMBER_VERDICTS.get(number)
            if verdict is None and key == "kto_tag":
                raise BadRow(f"{name} should be true or false, but is {reprlib.repr(value)}")
            return verdict
        if number in (0, 1):
            return bool(number)
        if key in _WEIGHTS and (number is not None or isinstance(json_in_cell(value), list)):
            raise BadRow(
                f"the row has the {name} {reprlib.repr(value)}, and a row is learnt in full or not at all",
                "Give 1 or 0, or rename the field if it is not about training. To weigh a group of rows, "
                "make it an entry of data with a weight.",
            )
        return None

    def convert(self, row: Fields, context: Context, verdicts: Mapping[str, bool], among_chats: bool) -> Record:
        if self.blank:
            if self.shape in (PROMPT, ALPACA, PAIR):
                raise SkipRow("an empty completion")
            raise SkipRow("no tokens" if self.shape.pretokenized else "no text")
        for name, verdict in verdicts.items():
            if not verdict and folded(name) in _LABELS:
                raise SkipRow(f"a {name} that is false, since only the replies labelled true are learnt")
            if not verdict:
                raise SkipRow(f"a {name} of 0 on the row")
        for name in self._media:
            if _is_medium(row[name]):
                raise SkipRow("images, audio or video, which onward does not train on")
        for name in self._unplaced:
            self._check_repeated(name, row)

        values = self._values(row)
        rejected = self.shape is not PAIR and has_content(values.get("rejected"))
        if rejected or (verdicts and not _LABELS.isdisjoint(map(folded, verdicts))):
            values["judged"] = True  # so only its last reply is known to be good
        if among_chats:
            values["among_chats"] = True
        record = self.shape.convert(values, context)
        if rejected:
            context.remark(ONLY_CHOSEN)
        for name, role in self._left_out.items():
            context.remark(f"{name} fields left out, since {role}_field is set and does not name them")
        return record

    def _values(self, row: Fields) -> dict[str, Any]:
        values: dict[str, Any] = dict(self._absent)
        for role, names in self.fields.items():
            if role == "text":
                values[role] = [row.get(name) for name in names]
            elif len(names) > 1:
                texts = [as_text(row.get(name), f"the field {name}") for name in names]
                values[role] = "\n\n".join(text for text in texts if text.strip())
            else:
                values[role] = row.get(names[0])
        for role, found in self._optional.items():
            values[role] = [row[name] for name in found] if role == "context" else row[found[0]]
            if len(found) > 1 and role in _ONE_FIELD_ROLES:
                given = [name for name in found if has_content(row[name])] or found
                if any(row[name] != row[given[0]] for name in given):
                    raise BadRow(f"the fields {' and '.join(given)} both give the {role}, and differ", "Keep one.")
                values[role] = row[given[0]]
        return values

    def _check_repeated(self, name: str, row: Fields) -> None:
        key = folded(name)
        if self.shape is CHAT and key not in _CHOICES:
            turns = as_list(row.get(self.required[0]), "the messages")
            if turns and role_of(json_in_cell(turns[-1])) == "user" and has_content(row[name]):
                raise BadRow(
                    f"the chat ends with the user's turn, and the field {name} may hold its reply",
                    f"To learn it, set prompt_field to {self.required[0]} and completion_field to {name}.",
                )
            return
        if key == "segments":
            segments = json_in_cell(row[name])
            repeated = not (isinstance(segments, list) and segments and _is_labelled(segments[0]))
        else:
            example = "\n".join(text for one in self.used for text in _texts(row.get(one)))
            repeated = all(text.strip() in example for text in _texts(row[name]))
        if repeated:
            return
        if self.shape is TEXT:
            remedy = "Set text_field to learn the text alone, or prompt_field and completion_field to learn a reply."
        elif key in _CHOICES:
            remedy = "Write them into the prompt, or leave them out by naming it with prompt_field or messages_field."
        else:
            remedy = "Name the field to learn with completion_field."
        raise BadRow(
            f"the field {name} bears on what should be learnt, and {self.shape.name} has no place for it", remedy
        )


def _is_medium(value: Any) -> bool:
    if isinstance(value, str) and _EMPTY_IMAGE.fullmatch(value):
        return False
    return has_content(value) and folded(value if isinstance(value, bool | str) else "") != "false"


def _is_labelled(segment: Any) -> bool:
    return isinstance(segment, Mapping) and as_number(segment.get("label")) in (0, 1)


def _texts(value: Any) -> list[str]:
    """All the text within a value."""
    value = json_in_cell(value)
    if isinstance(value, Mapping | list | tuple):
        return [text for item in (value.values() if isinstance(value, Mapping) else value) for text in _texts(item)]
    return [] if is_empty(value) else [str(value)]
