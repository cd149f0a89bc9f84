"""The user's own functions and classes: loading them, identifying them for a resume, and reporting their errors."""

from onward.usercode.failures import UserCodeError
from onward.usercode.loading import UserCode, forget_loaded, load
from onward.usercode.reference import Reference

__all__ = ["Reference", "UserCode", "UserCodeError", "forget_loaded", "load"]
