"""The code that a job's settings name. Call these only with the present command's settings, never a stored run's."""

import contextlib
from collections.abc import Iterator

from onward import usercode
from onward.checksums import new_checksum
from onward.settings.schema import ResultSettings, Settings, keys_tagged


def references(settings: Settings, key: str) -> tuple[usercode.Reference, ...]:
    value = getattr(settings, key)
    return value if isinstance(value, tuple) else () if value is None else (value,)


def load_code(reference: usercode.Reference, key: str) -> usercode.UserCode:
    return usercode.load(reference, key, decides_result=key in ResultSettings.model_fields)


@contextlib.contextmanager
def user_code(settings: Settings) -> Iterator[None]:
    """Loads it for one job, before the slow work, so that a slip shows at once."""
    usercode.forget_loaded()
    try:
        for key in sorted(keys_tagged("code")):
            for reference in references(settings, key):
                if not reference.is_bare_name:
                    load_code(reference, key)
        yield
    finally:
        usercode.forget_loaded()


def code_fingerprints(settings: Settings) -> dict[str, str]:
    """Of each setting whose code decides the result. A built-in counts by its name."""
    fingerprints = {}
    for key in sorted(keys_tagged("code").intersection(ResultSettings.model_fields)):
        parts = [one.text if one.is_bare_name else load_code(one, key).fingerprint for one in references(settings, key)]
        if parts:
            fingerprints[key] = new_checksum(",".join(parts).encode()).hexdigest()
    return fingerprints
