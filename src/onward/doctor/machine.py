"""The device, its driver, the libraries, and how fast the device multiplies matrices."""

import os
import platform
import subprocess
import time
from typing import Any

import psutil
import torch

from onward.console import format_bytes
from onward.doctor.check import Check
from onward.engine.environment import describe_environment
from onward.models.fast.cpu_matmul import product
from onward.planner.hardware import Device, is_present
from onward.planner.unusable_gpu import unusable_gpu

_DRIVER_QUERY = ("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
_PATIENCE_SECONDS = 20
_PRODUCT_SIDES = {"cuda": 8192, "mps": 4096, "cpu": 2048}
_PRODUCT_SECONDS = 2.0


def best_device() -> Device:
    if is_present("cuda"):
        return "cuda"
    return "mps" if is_present("mps") else "cpu"


def describe_software() -> dict[str, Any]:
    """It touches no GPU, so a bug report has this even where the GPU fails at its first use."""
    environment = describe_environment(torch.device("cpu"), 1)
    of_a_job = ("device", "ranks", "ranks_per_node")
    return {
        "system": platform.platform(),
        **{key: value for key, value in environment.items() if key not in of_a_job},
        "cuda": torch.version.cuda,
        "driver": _driver_version(),
    }


def _driver_version() -> str | None:
    try:
        answer = subprocess.run(_DRIVER_QUERY, capture_output=True, text=True, timeout=_PATIENCE_SECONDS, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return answer.stdout.strip().partition("\n")[0] or None


def check_device(device: Device, software: dict[str, Any]) -> Check:
    if device == "cuda":
        return _check_gpu(software)
    memory = torch.mps.recommended_max_memory() if device == "mps" else psutil.virtual_memory().total
    name = "Apple GPU" if device == "mps" else software["processor"]
    figures = {"device": device, "name": name, "memory_bytes": memory}
    if obstacle := unusable_gpu():
        remedy = "Install a build of torch for the CUDA version that nvidia-smi shows"
        return Check("device", "fault", f"{obstacle}. {remedy}. The other checks run on the CPU", figures)
    summary = f"{name}, {format_bytes(memory)}"
    if device == "cpu":
        is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        summary += "; CUDA_VISIBLE_DEVICES hides any GPU" if is_hidden else "; no GPU was found"
    return Check("device", "ok", summary, figures)


def _check_gpu(software: dict[str, Any]) -> Check:
    gpu, count = torch.cuda.get_device_properties(torch.cuda.current_device()), torch.cuda.device_count()
    figures = {
        "device": "cuda",
        "name": gpu.name,
        "memory_bytes": gpu.total_memory,
        "capability": f"{gpu.major}.{gpu.minor}",
        "count": count,
    }
    summary = (
        f"{gpu.name}, {format_bytes(gpu.total_memory)}, compute capability {figures['capability']}, "
        f"driver {software['driver'] or 'unknown'}, CUDA {software['cuda']}"
    )
    try:  # torch also lists a GPU for which its build has no kernels
        is_wrong = bool(torch.ones(8, device="cuda").sum() != 8)
    except RuntimeError as error:
        cause = f"torch cannot run a kernel on it, and was built for {', '.join(torch.cuda.get_arch_list())}"
        return Check("device", "fault", f"{summary}: {cause}", figures, str(error))
    if is_wrong:
        return Check("device", "fault", f"{summary}: it adds eight ones up wrongly", figures)
    return Check("device", "ok", summary + (f"; the first of {count} GPUs" if count > 1 else ""), figures)


def product_rate(device: Device, dtype: torch.dtype) -> float:
    """In FLOP/s: the best of as many large products as fit into two seconds."""
    side, wait = _PRODUCT_SIDES[device], torch.get_device_module(device).synchronize
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    times, end = list[float](), time.perf_counter() + _PRODUCT_SECONDS
    while len(times) < 3 or time.perf_counter() < end:
        wait()
        began = time.perf_counter()
        product(matrix, matrix)
        wait()
        times.append(time.perf_counter() - began)
    return 2 * side**3 / min(times)
