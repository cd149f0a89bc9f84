"""Templates that write today's date. A cache built again on another day must hold the same tokens."""

import functools
import re
from datetime import date

FIXED_DATE = date(2024, 7, 26)  # what Llama 3's templates write where they have no clock

_CLOCK_CALL = re.compile(r"""\bstrftime_now\(\s*(["'])((?:(?!\1).)*)\1\s*\)""")
_CLOCK_OR_CHANCE = re.compile(r"\b(strftime_now|lipsum)\s*\(|=\s*strftime_now\b(?! is )|\|\s*random\b")


@functools.cache
def with_fixed_date(template: str) -> str:
    """The text is rewritten because transformers passes a template no function of the caller's."""
    return _CLOCK_CALL.sub(lambda call: f"({call[1]}{FIXED_DATE.strftime(call[2])}{call[1]})", template)


def still_varies(template: str) -> bool:
    return bool(_CLOCK_OR_CHANCE.search(with_fixed_date(template)))
