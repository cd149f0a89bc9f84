"""Which of a run's stored settings its user changed."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from onward.settings.schema import Settings

NAMING_KEYS = ("output_dir", "run_name")  # the report's title has them


def changed_settings(stored: Mapping[str, Any], left_out: Collection[str]) -> dict[str, Any]:
    """`left_out` had the default of their time. A key that the schema lacks is a custom loop's own, and is kept."""
    return {
        key: value
        for key, value in stored.items()
        if key not in (*left_out, *NAMING_KEYS) and value is not None and value != _default(key, stored)
    }


def _default(key: str, stored: Mapping[str, Any]) -> Any:
    field = Settings.model_fields.get(key)
    if field is None or field.is_required():
        return None
    if field.default is None and key != "max_length":  # it may follow from the others, as the learning rate does
        # Not validated, since that could read or load what the settings name.
        others = {name: value for name, value in stored.items() if name != key and name in Settings.model_fields}
        with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError, ArithmeticError):
            return getattr(Settings.model_construct(**others).resolved(stored["max_length"]), key)
    return to_jsonable_python(field.default)
