"""Tells a model that one of the planner's experiments cannot handle from a bug in onward."""

import traceback

# These only hand a call on, so what they raise comes from the operator or the module behind them.
_RELAYS = ("_run_operator", "call", "__torch_function__", "__getattr__")


def is_own_bug(error: Exception) -> bool:
    """Whether a line of onward's raised the error. A RuntimeError is how torch refuses an operation on a tensor."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_own_line = frame.f_globals.get("__name__", "").startswith("onward.") and frame.f_code.co_name not in _RELAYS
    return is_own_line and not isinstance(error, RuntimeError)


def in_one_line(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:160]}"
