"""The role of each of a row's fields in its dataset format, and what its other fields say about it."""

import re
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

from onward.data.chat.messages import role_of
from onward.data.formats.catalogue import ALPACA, CHAT, COMPLETIONS, PAIR, PROMPT, TEXT, WITH_PROMPTS
from onward.data.formats.exchanges import CHAT_ROLES
from onward.data.formats.feedback import MARGIN, NO_LABEL, both_sides, with_label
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
_MASKS = frozenset(("loss_mask", "loss_masks", "loss_weights"))
_CHAT_MASKS = frozenset(("weights", "mask", "masks"))  # beside a chat, a list under these names is about its turns
_LABELS = frozenset(("label", "kto_tag", "desirable", "is_desirable", "is_correct"))
_VERDICTS = {
    **dict.fromkeys(("yes", "good", "desirable", "chosen", "accepted", "preferred", "correct"), True),
    **dict.fromkeys(("no", "bad", "undesirable", "rejected", "non-preferred", "incorrect"), False),
}
_NUMBER_VERDICTS = {1.0: True, 0.0: False, -1.0: False}
_CHOICES = frozenset(("choices", "options"))
_BETTER_REPLIES = frozenset(("reflection", "corrected", "revision"))
_WORKINGS = frozenset(("solution", "explanation"))
_SECOND_TEXTS = frozenset(("aspect", "aspect_term", "aspect_category", "context"))  # on which a class depends
_QUESTIONS = frozenset(PROMPT.required["prompt"])
# A field that the settings name is taken as it is, so these roles then add nothing to it.
_SET_ASIDE = {
    "prompt": ("instruction", "context", "input", "messages"),
    "completion": ("reasoning", "rejected"),
    "messages": ("instruction", "context", "input", "prompt", "reasoning", "rejected"),
}
_ONE_FIELD_ROLES = ("system", "tools", "history", "reasoning")

WATCHED_FIELDS = _MEDIA.union(
    _WEIGHTS, _MASKS, _CHAT_MASKS, _SWITCHES, _LABELS, _CHOICES, _BETTER_REPLIES, _WORKINGS, ["suffix"]
)


class RowLayout:
    """The format and the fields' roles, for rows that have the same fields and leave the same ones empty."""

    def __init__(
        self,
        row_format: DatasetFormat,
        fields: Named,
        names: Collection[str],
        filled: Collection[str],
        named: Collection[str],
    ) -> None:
        self.format, self.fields = row_format, fields
        self.required = [name for group in fields.values() for name in group]
        self.blank = not any(name in filled for name in self.required)
        self.used = set(self.required)

        set_aside = {role: key for key in named for role in _SET_ASIDE.get(key, ()) if row_format in WITH_PROMPTS}
        self._optional: dict[str, list[str]] = {}
        self._left_out: dict[str, str] = {}
        for role, usual in row_format.optional.items():
            found = [name for one in usual for name in names if folded(name) == one and name not in self.required]
            if role in set_aside and role not in fields:
                self._left_out |= {name: set_aside[role] for name in found if name in filled and role != "rejected"}
            elif role not in fields:
                self.used.update(found)
                self._optional[role] = [name for name in found if name in filled]
        self._absent = dict.fromkeys(row_format.optional)
        self._optional = {role: found for role, found in self._optional.items() if found}

        others = {name: folded(name) for name in names if name in filled and name not in self.used}
        supervised = row_format.kind == "supervised"
        self._media = [name for name, key in others.items() if key in _MEDIA and supervised]
        marks = _WEIGHTS | _SWITCHES | _MASKS | (_CHAT_MASKS if row_format is CHAT else frozenset())
        self.marks = [name for name, key in others.items() if key in marks]
        self.weights = [name for name, key in others.items() if key in _WEIGHTS and supervised]
        if supervised and row_format is not PAIR:
            self.marks += [name for name, key in others.items() if key in _LABELS]
        self._unplaced = [name for name, key in others.items() if key in self._unplaced_fields(named)]

        self.prompt_fields = self._prompt_fields(names)
        roles = [role for role in CHAT_ROLES if role not in set_aside] if row_format in (PROMPT, PAIR) else []
        # Where some row has one of these, the file's plain prompts are chats.
        self.chat_fields = frozenset(name for role in roles for name in row_format.optional.get(role, ()))
        if row_format is PROMPT and not named and folded(fields["prompt"][0]) == "input":
            self.chat_fields |= {"instruction"}

    def _prompt_fields(self, names: Collection[str]) -> list[str]:
        """The fields of which some row of the file must fill one."""
        if self.format is PAIR and not {"messages", "instruction", "input"} & {*self.fields, *self._optional}:
            return [*self.fields.get("prompt", ())] or [
                name for name in names if folded(name) in PAIR.optional["prompt"]
            ]
        if self.format not in (PROMPT, ALPACA):
            return []
        own = self.fields.get("prompt") or self.fields["instruction"]
        return [*own, *self._optional.get("instruction", ()), *self._optional.get("input", ())]

    def _unplaced_fields(self, named: Collection[str]) -> set[str]:
        """Fields that affect the example and have no place in it. They are accepted only if they repeat its text."""
        if self.format is TEXT:
            return set() if named else {*COMPLETIONS, "instruction", "system", "system_prompt", "segments"}
        if self.format.kind == "classes" and not self.format.pretokenized and "text" not in named:
            return set(_SECOND_TEXTS)
        if self.format not in WITH_PROMPTS:
            return set()
        fields: set[str] = set()
        if "prompt" not in named and "messages" not in named:
            fields |= _CHOICES
        if self.format is PROMPT and "prompt" not in named:
            fields.add("suffix")  # of a row for filling in the middle
        if self.format is CHAT:
            fields |= {*COMPLETIONS, "chosen"}
            if "messages" not in named:
                fields |= _QUESTIONS
        elif self.format is not PAIR and "completion" not in named:
            fields |= _BETTER_REPLIES
            if "answer" in map(folded, self.required):
                fields |= _WORKINGS
        return fields

    def verdict(self, name: str, row: Fields) -> bool | None:
        """Whether a field of `marks` says to learn the row. None if its value shows that it means something else."""
        value, key = row[name], folded(name)
        number = as_number(value)
        if key in _LABELS:
            verdict = _VERDICTS.get(folded(value)) if number is None else _NUMBER_VERDICTS.get(number)
            if verdict is None and key == "kto_tag":
                raise BadRow(f"{name} should be true or false, but is {reprlib.repr(value)}")
            return verdict
        items = json_in_cell(value)
        if isinstance(items, list) and (self.format is CHAT or key in _WEIGHTS | _MASKS):
            return _verdict_of_list(name, items)
        if key in _CHAT_MASKS:
            return None
        if number in (0, 1):
            return bool(number)
        if key in _WEIGHTS | _MASKS and number is not None:
            raise BadRow(
                f"the row has the {name} {reprlib.repr(value)}, and a row is learnt in full or not at all",
                "Give 1 or 0, or rename the field if it is not about training. To weigh a group of rows, "
                "make it an entry of data with a weight. To weigh each row, use the field in a loss_fn.",
            )
        return None

    def convert(self, row: Fields, context: Context, verdicts: Mapping[str, bool], among_chats: bool) -> Record:
        if self.blank:
            if context.asks:
                raise SkipRow("no prompt")
            if self.format in (PROMPT, ALPACA, PAIR):
                raise SkipRow("an empty completion")
            raise SkipRow("no tokens" if self.format.pretokenized else "no text")
        feedback = None if context.asks else context.feedback
        for name, verdict in verdicts.items():
            if feedback == "labels" and folded(name) in _LABELS:
                continue
            if not verdict and folded(name) in _LABELS:
                raise SkipRow(
                    f"a {name} that is false, since only the replies labelled true are learnt; "
                    "task: kto learns from both kinds"
                )
            if not verdict:
                raise SkipRow(f"a {name} of 0 on the row")
        for name in self._media:
            if _is_medium(row[name]):
                raise SkipRow("images, audio or video, which onward does not train on")
        for name in self._unplaced:
            # A reply in another field is no loss to a question, but its choices would be.
            if not context.asks or folded(name) in _CHOICES | {"suffix"}:
                self._check_repeated(name, row)

        values = self._values(row)
        rejected = self.format is not PAIR and has_content(values.get("rejected"))
        if rejected or (verdicts and not _LABELS.isdisjoint(map(folded, verdicts))):
            values["judged"] = True  # so only its last reply is known to be good
        if among_chats:
            values["among_chats"] = True
        record: Record
        if feedback == "labels":
            label = self._label(row, verdicts)
            record = with_label(self.format.convert(values, context), label)
        elif feedback:
            margin = next((value for name, value in row.items() if folded(name) == MARGIN), None)
            record = both_sides(self.format, values, context, margin)
        else:
            record = self.format.convert(values, context)
        if rejected and feedback in (None, "labels"):
            context.remark(ONLY_CHOSEN)
        for name, role in self._left_out.items():
            context.remark(f"{name} fields left out, since {role}_field is set and does not name them")
        return record

    def _label(self, row: Fields, verdicts: Mapping[str, bool]) -> bool:
        if self.format is PAIR:
            raise BadRow(
                "the row is a preference pair, and this task takes single replies with labels", "Use task: dpo."
            )
        names = [name for name in self.marks if folded(name) in _LABELS]
        labels = {verdicts[name] for name in names if name in verdicts}
        if not names:
            raise SkipRow(NO_LABEL)
        if len(labels) != 1:
            given = " and ".join(f"the {name} {reprlib.repr(row[name])}" for name in names)
            raise BadRow(f"the row has {given}", "Give it one label: true or false, 1 or 0, or a word such as good.")
        return labels.pop()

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
        if self.format.kind == "classes":
            texts = ",".join(self.required[:-1])
            raise BadRow(
                f"the class may depend on the field {name}, which is not among the texts",
                f"Set text_field to {texts},{name} to use it, or to {texts} to leave it out.",
            )
        if self.format is CHAT and key not in _CHOICES:
            turns = as_list(row.get(self.required[0]), "the messages")
            roles = [role_of(json_in_cell(turn)) for turn in turns]
            if not roles or not has_content(row[name]):
                return
            if key in _QUESTIONS and set(roles) == {"assistant"}:
                raise BadRow(
                    f"the chat has only replies, and the field {name} may hold their question",
                    f"Set prompt_field to {name} and completion_field to {self.required[0]}.",
                )
            if key not in _QUESTIONS and roles[-1] == "user":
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
        if self.format is TEXT:
            remedy = "Set text_field to learn the text alone, or prompt_field and completion_field to learn a reply."
        elif key in _CHOICES or key == "suffix":
            remedy = (
                "Write the field into the prompt, or leave it out by naming it with prompt_field or messages_field."
            )
        else:
            remedy = "Name the field to learn with completion_field."
        raise BadRow(
            f"the field {name} affects what should be learnt, and {self.format.name} has no place for it", remedy
        )


def _verdict_of_list(name: str, items: list[Any]) -> bool | None:
    """A list of marks for the turns or the tokens cannot be lined up with them safely, unless it leaves out none."""
    numbers = [as_number(item) for item in items]
    if not numbers or (None in numbers and folded(name) not in _WEIGHTS | _MASKS):
        return None
    if folded(name) in _SWITCHES and not set(numbers) <= {0, 1}:
        return None  # measurements
    if set(numbers) == {1} and folded(name) not in ("mask", "masks"):
        return True
    raise BadRow(
        f"the row has the {name} {reprlib.repr(items)}, and a row is learnt in full or not at all",
        "To leave out a turn of a chat, give that turn a weight of 0. Or rename the field if it is not about training.",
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
