"""An NVIDIA GPU that the machine has and that torch cannot use."""

import os
import subprocess

import torch

from onward.errors import in_one_line

_QUERY = ("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
_PATIENCE_SECONDS = 20


def unusable_gpu() -> str | None:
    """Where torch finds no CUDA device: the GPU that is there all the same, and what stands in the way."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # hidden on purpose
        return None
    try:
        answer = subprocess.run(_QUERY, capture_output=True, text=True, timeout=_PATIENCE_SECONDS, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return None
    first_line = answer.stdout.strip().partition("\n")[0]
    if answer.returncode:  # images often hold the tool with no GPU, but only a loaded driver can be of another version
        return f"NVIDIA's driver cannot be used: {first_line}" if "mismatch" in first_line else None
    if not first_line:
        return None
    name, _, driver = first_line.rpartition(", ")
    return f"torch {torch.__version__} cannot use the {name} with driver {driver}: {_obstacle()}"


def _obstacle() -> str:
    if torch.version.cuda is None:
        return "it is built without CUDA"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f"it is built for CUDA {torch.version.cuda}, which fails with {in_one_line(error)}"
    return f"it is built for CUDA {torch.version.cuda}, which finds no device"
