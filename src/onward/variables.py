"""Environment variables that hold for a block, and are then as they were."""

import contextlib
import os
from collections.abc import Iterator, Mapping


@contextlib.contextmanager
def with_variables(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextlib.contextmanager
def with_default_variables(variables: Mapping[str, str]) -> Iterator[None]:
    """Those that the user has set stay as they are."""
    with with_variables({name: value for name, value in variables.items() if name not in os.environ}):
        yield
