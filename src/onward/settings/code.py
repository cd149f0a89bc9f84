"""The code that a job's settings name. Call these only with the present command's settings, never a stored run's."""

import contextlib
from collections.abc import Iterator

from onward import usercode
from onward.checksums import new_checksum
from onward.settings.schema import ResultSettings, Settings, keys_tagged


def references(settings: Settings, key: str) -> tuple[usercode.Reference, ...]:
    value = getattr(settings, key)
    if value is None:
        return ()
    return value if isinstance(value, tuple) else (value,)


def load_code(reference: usercode.Reference, key: str) -> usercode.UserCode:
    return usercode.load(reference, key, decides_result=key in ResultSettings.model_fields)


@contextlib.contextmanager
def user_code(settings: Settings) -> Iterator[None]:
    """Loads it for one job, before the slow work, so that a slip shows at once."""
    usercode.forget_loaded()
    try:
        for key in sorted(keys_tagged("code")):
            for reference in references(settings, key):
                if reference.is_code:
                    load_code(reference, key)
        yield
    finally:
        usercode.forget_loaded()


def code_fingerprints(settings: Settings) -> dict[str, str]:
    """Of each setting whose code decides the result."""
    fingerprints = {}
    for key in sorted(keys_tagged("code").intersection(ResultSettings.model_fields)):
        parts = [_fingerprint(one, key) for one in references(settings, key)]
        if parts:
            fingerprints[key] = new_checksum(",".join(parts).encode()).hexdigest()
    return fingerprints


def _fingerprint(reference: usercode.Reference, key: str) -> str:
    """A built-in counts by its name. A model only holds its place, for the checksum of its files to be added."""
    if reference.is_code:
        return load_code(reference, key).fingerprint
    return "<model>" if reference.is_model else reference.text
