"""Refuses to resume a run with other settings or data, unless the user allows the change."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from onward.checkpoint.run_record import Change
from onward.errors import InputError


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Change]:
    # As it would be stored: tuples become lists, and infinity, which JSON lacks, becomes text.
    new = json.loads(json.dumps(new), parse_constant=str)
    return {key: Change(old=old.get(key), new=new.get(key)) for key in {**old, **new} if old.get(key) != new.get(key)}


def describe(key: str, change: Change) -> str:
    old, new = ("not set" if value in (None, []) else value for value in (change.old, change.new))
    return f"{key}: was {old}, now {new}"


def refusal(changes: Mapping[str, Change], allowed: Collection[str], place: str, other_way: str) -> InputError:
    lines = "".join(f"\n  {describe(key, change)}" for key, change in changes.items() if key not in allowed)
    return InputError(
        f"Cannot resume from {place}, because these have changed:{lines}",
        f"Put them back, or accept the change with allow_changes: {other_way.format(keys=','.join(changes))}",
    )
