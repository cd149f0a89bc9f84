"""From the labels in the rows to a classifier's classes, in the order of its head."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from onward.console import counted
from onward.data.entries import Entry
from onward.data.formats.classes import LABEL_FIELDS, label_name
from onward.data.rows import folded
from onward.engine.examples import IGNORED
from onward.errors import InputError

_UNLABELLED = "-1"
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")
_SEPARATOR = re.compile(r"\s*[|,;]\s*")
_LISTED_CLASSES = 10
_MOST_STAR_RATINGS = 11  # from 0 to 5 by halves


@dataclass(frozen=True)
class Classes:
    names: tuple[str, ...] = ()
    numbers: Mapping[str, int] = field(default_factory=dict)  # of every label in the rows; IGNORED for unlabelled
    new_head: bool = False
    notes: tuple[str, ...] = ()


def find_classes(
    training: Sequence[Entry], held_out: Sequence[Entry], head: Sequence[str], stored: Sequence[str]
) -> Classes:
    """The order is that of an earlier launch, else of the trained head, else of a ClassLabel, else sorted."""
    rows, declared = _rows_by_label(training), _declared_names([*training, *held_out])
    labels = list(rows + _rows_by_label(held_out))
    notes = []
    if _UNLABELLED in labels and _marks_unlabelled(labels, [*head, *declared]):
        count = sum(_rows_by_label(group)[_UNLABELLED] for group in (training, held_out))
        notes.append(
            f"{counted(count, 'row')} skipped: the label -1 marks a row without one. If it is a class, rename it"
        )
        labels.remove(_UNLABELLED)
        del rows[_UNLABELLED]

    head_names = _names_for_head(head, declared, labels)
    names = head_names or [*declared, *_sorted_names(rows, declared)]
    order = _Order(names)
    numbers = {label: order.number(label, by_index=bool(head_names or declared)) for label in labels}
    _check_coverage(numbers, rows, held_out)
    found = {label: number for label, number in numbers.items() if number is not None}
    if stored_numbers := _renumbered(found, names, stored):
        names, found = list(stored), stored_numbers
    elif not head_names and not declared:
        _check_are_classes(rows, training)

    if head_names:
        notes.append("the model's trained head is kept, with the order of its labels")
    elif head:
        notes.append(f"the head is new, since the model's was trained on other labels: {_listing(head)}")
    notes += _spelling_notes(found, names)
    notes.append(f"{len(names):,} classes: {_listing(names)}")
    new_head = not head_names and len(head) == len(names)  # a head of another size is new in any case
    return Classes(tuple(names), {_UNLABELLED: IGNORED} | found, new_head, tuple(notes))


def numbers_in_head(entries: Sequence[Entry], head: Sequence[str]) -> dict[str, int]:
    """Each label's row in a trained head, for an evaluation of that head."""
    labels, declared = list(_rows_by_label(entries)), _declared_names(entries)
    unlabelled = {_UNLABELLED: IGNORED} if _marks_unlabelled(labels, [*head, *declared]) else {}
    labels = [label for label in labels if label not in unlabelled]
    order = _Order(_names_for_head(head, declared, labels) or head)
    numbers = {label: number for label in labels if (number := order.number(label)) is not None}
    for entry in entries:
        for label, issue in entry.cached.tally.classes.items():
            if label not in numbers and label not in unlabelled:
                raise InputError(
                    f"The model has no class {label[:60]!r} ({entry.first(issue)}).",
                    f"Its classes are: {_listing(head)}.",
                )
    return unlabelled | numbers


def _rows_by_label(entries: Sequence[Entry]) -> Counter[str]:
    rows: Counter[str] = Counter()
    for entry in entries:
        rows.update({label: issue.count for label, issue in entry.cached.tally.classes.items()})
    return rows


def _key(label: str) -> str:
    """Labels that differ only in letter case or spacing are one class."""
    return " ".join(label_name(label).split()).casefold() if label.strip() else ""


def _marks_unlabelled(labels: Sequence[str], known: Sequence[str]) -> bool:
    """-1 is a class only where something names it, in the two classes -1 and 1, and on a scale that goes below it."""
    is_signed = set(labels) == {"-1", "1"} or "-2" in labels
    return _UNLABELLED not in known and not is_signed


def _declared_names(entries: Sequence[Entry]) -> list[str]:
    """The names of the label column's ClassLabel, in its order."""
    names: list[str] = []
    for entry in entries:
        columns = [folded(name) for name in entry.spec.named.get("label", LABEL_FIELDS)]
        for origin in entry.spec.origins:
            by_column = {folded(column): classes for column, classes in origin.class_names.items()}
            names += next((by_column[column] for column in columns if column in by_column), ())
    return list(dict.fromkeys(names))


def _names_for_head(head: Sequence[str], declared: Sequence[str], labels: Sequence[str]) -> list[str]:
    """A name for each row of the trained head, or none if the labels are not those that it was trained on."""
    if _Order(head).holds(labels, by_index=False):
        return list(head)
    is_unnamed = list(head) == [f"LABEL_{number}" for number in range(len(head))]
    if is_unnamed and len(declared) == len(head) and _Order(declared).holds(labels):
        return list(declared)
    if not _Order(head).holds(labels):
        return []
    if len(labels) < len(head) and set(labels) == {str(number) for number in range(len(labels))}:
        return []  # a complete numbering of fewer classes
    return [str(number) for number in range(len(head))] if is_unnamed else list(head)


def _sorted_names(rows: Counter[str], declared: Sequence[str]) -> list[str]:
    """The classes that are not declared, each in its commonest spelling."""
    spellings: dict[str, str] = {}
    order = _Order(declared)
    for label, _ in rows.most_common():
        if order.number(label) is None:
            spellings.setdefault(_key(label), label)
    return sorted(
        spellings.values(), key=lambda name: (_value(name) if _NUMBER.fullmatch(name) else float("inf"), name)
    )


def _value(label: str) -> float:
    return float(label.replace(",", "."))


class _Order:
    """Class names in their order, to look labels up in."""

    def __init__(self, names: Sequence[str]) -> None:
        backwards = list(enumerate(names))[::-1]  # so that the first of two alike wins
        self._exact = {name: number for number, name in backwards}
        self.by_key = {_key(name): number for number, name in backwards}
        self._indices = 0 if any(_NUMBER.fullmatch(name) for name in names) else len(names)

    def number(self, label: str, *, by_index: bool = True) -> int | None:
        """A label that is a number may also be the place itself, unless the names are numbers."""
        number = self._exact.get(label, self.by_key.get(_key(label)))
        if number is None and by_index and label.isdecimal() and int(label) < self._indices:
            return int(label)
        return number

    def holds(self, labels: Sequence[str], *, by_index: bool = True) -> bool:
        return all(self.number(label, by_index=by_index) is not None for label in labels)


def _renumbered(numbers: Mapping[str, int], names: Sequence[str], stored: Sequence[str]) -> dict[str, int]:
    """The labels' numbers in a stored order, or none if that order lacks one of them."""
    if list(stored) == list(names):
        return dict(numbers)
    places = _Order(stored).by_key
    renumbered = {}
    for label, number in numbers.items():
        place = places.get(_key(label), places.get(_key(names[number])))
        if place is None:
            return {}
        renumbered[label] = place
    return renumbered


def _check_coverage(numbers: Mapping[str, int | None], rows: Counter[str], held_out: Sequence[Entry]) -> None:
    if len({numbers[label] for label in rows}) < 2:
        raise InputError(
            f"Every row of data has the same label, {min(rows, default=_UNLABELLED)!r}.",
            "Check label_field. If the file is sorted by class, max_samples reads only its first rows.",
        )
    for entry in held_out:
        for label, issue in entry.cached.tally.classes.items():
            if label in numbers and numbers[label] is None:
                raise InputError(
                    f"eval_data has the label {label!r}, which no row of data has ({entry.first(issue)}).",
                    "Spell the labels alike in both, or remove those rows.",
                )


def _check_are_classes(rows: Counter[str], entries: Sequence[Entry]) -> None:
    def described(label: str) -> str:
        entry = next(entry for entry in entries if label in entry.cached.tally.classes)
        return f"{label[:60]!r} ({entry.first(entry.cached.tally.classes[label])})"

    count, distinct = rows.total(), len({_key(label) for label in rows})
    are_numbers = all(_NUMBER.fullmatch(label) for label in rows)
    if score := _a_score(rows):
        raise InputError(
            f"The labels are scores and not classes, such as {described(score)}.",
            "onward has no regression task. Round the scores, or group them into named classes.",
        )
    if not are_numbers and (compound := _a_compound(rows)):
        raise InputError(
            f"A label holds several classes, {described(compound)}, and task: classify takes one class a row.",
            "Keep one class for each row; multi-label rows are not supported. If it is one class, rename it.",
        )
    if count < 200 and any(entry.cached.tally.cut_short for entry in entries):
        return  # the first few rows of a set with many classes may well all differ
    are_sentences = sum(len(label.split()) for label in rows) > 5 * len(rows)
    fewest = 4 if are_sentences else 12
    are_amounts = are_numbers and distinct > 20 and max(abs(_value(label)) for label in rows) > 2 * distinct
    if distinct >= fewest and distinct >= (0.5 if are_amounts else 0.9) * count:
        raise InputError(
            f"{count:,} rows have {distinct:,} different labels, such as {described(next(iter(rows)))}: "
            "these are ids, scores or free text, and not classes.",
            "Give each row one of a few classes, and check that label_field names that field.",
        )


def _a_score(rows: Counter[str]) -> str | None:
    """A label with a fraction, if most labels are numbers and they are not ratings in half stars."""
    values = {label: _value(label) for label in rows if _NUMBER.fullmatch(label)}
    fractions = [label for label, value in values.items() if value % 1]
    if not fractions or 2 * len(values) <= len(rows):
        return None
    are_stars = len(values) <= _MOST_STAR_RATINGS and all(value % 0.5 == 0 for value in values.values())
    return None if are_stars else fractions[0]


def _a_compound(labels: Collection[str]) -> str | None:
    """A label such as "a|b", where a and b are classes themselves. "Food, drink" alone is one class."""
    parts = {_key(label): _SEPARATOR.split(_key(label)) for label in labels}
    uses = Counter(part for one in parts.values() for part in set(one))
    first_parts = {one[0] for one in parts.values()}
    for label in labels:
        own = parts[_key(label)]
        if len(own) < 2 or not all(own):
            continue
        all_recur = all(uses[part] > 1 for part in own)
        has_class = any(part in parts for part in own)
        if has_class and (all_recur or ", " not in label):
            return label
        if all_recur and first_parts.intersection(own[1:]):
            return label
    return None


def _spelling_notes(numbers: Mapping[str, int], names: Sequence[str]) -> list[str]:
    others = [f"{label!r} as {names[number]!r}" for label, number in numbers.items() if label != names[number]]
    return [f"labels are read as the class that they spell or number: {_listing(others)}"] if others else []


def _listing(names: Sequence[str]) -> str:
    return ", ".join(names[:_LISTED_CLASSES]) + (", ..." if len(names) > _LISTED_CLASSES else "")
