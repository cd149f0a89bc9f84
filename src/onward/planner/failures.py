"""Tells a model that one of the planner's experiments cannot handle from a bug in onward."""

import sys
import traceback
from types import FrameType

# These only hand a call on, so what they raise comes from the operator or the module behind them.
_RELAYS = ("_run_operator", "call", "__torch_function__", "__getattr__")
_DISPATCHERS = ("__torch_dispatch__", "_count")  # every operator passes through these on its way to a relay


class Untraceable(Exception):
    """Raised where onward itself finds that a model is beyond an experiment."""


def is_own_bug(error: Exception) -> bool:
    """Whether a line of onward's raised the error, or asked torch for something that torch refused."""
    if isinstance(error, Untraceable):
        return False
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in reversed(frames):
        package, function = _package_of(frame), frame.f_code.co_name
        if package == "torch" and function == "backward" and frame.f_globals["__name__"] == "torch.autograd":
            return False  # a derivative of torch's own has failed, and nothing shows whose operation it belongs to
        if frame.f_globals.get("__name__") == "onward.compat" and function == "__getattr__":
            return False  # a library has renamed a private name
        if package == "onward":
            if function not in _RELAYS and (function not in _DISPATCHERS or frame is frames[-1]):
                return True
        elif package != "torch" and package not in sys.stdlib_module_names:
            return False
    return False


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]
