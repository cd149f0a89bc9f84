"""What a launch records of its process: the machine, the libraries, the command, and the memory in use."""

import contextlib
import functools
import os
import platform
import re
import resource
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

from onward import __version__
from onward.checksums import checksum_of_files

# Those that can change a token or a bit. transformers uses the last four's kernels wherever they are installed.
_LIBRARIES = (
    *("transformers", "tokenizers", "peft", "numpy", "bitsandbytes", "triton"),
    *("flash-linear-attention", "fla-core", "causal-conv1d", "mamba-ssm"),
)
_COMPUTING = ("distributed", "engine", "generation", "methods", "models", "recipe", "tasks", "train")


@functools.cache
def processor_name(cpuinfo: Path = Path("/proc/cpuinfo")) -> str:
    """With its model's numbers, since a cloud's processors of different generations share one name."""
    text = cpuinfo.read_text() if cpuinfo.exists() else ""

    def values(key: str) -> str:
        return "/".join(sorted(set(re.findall(rf"^{key}\s*: (.*)", text, re.M))))

    if values("model name") and values("cpu family"):
        return f"{values('model name')} (family {values('cpu family')}, model {values('model')})"
    if values("CPU part"):  # ARM, whose cores may be of several kinds
        return f"{platform.machine()} (implementer {values('CPU implementer')}, part {values('CPU part')})"
    return platform.processor() or platform.machine()


def describe_environment(device: torch.device, ranks: int) -> dict[str, Any]:
    on_cuda = device.type == "cuda"
    return {
        "device": device.type,
        "processor": torch.cuda.get_device_name(device) if on_cuda else processor_name(),
        "instructions": f"CUDA {torch.version.cuda}" if on_cuda else torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads() if device.type == "cpu" else None,
        "ranks": ranks,
        "ranks_per_node": int(os.environ.get("LOCAL_WORLD_SIZE", ranks)),
        "python": ".".join(platform.python_version_tuple()[:2]),
        "onward": __version__,
        "onward_source": _source_checksum(),
        "torch": str(torch.__version__),
        **_library_versions(),
    }


@functools.cache
def _source_checksum() -> str:
    """Covers the code that computes a step, since an install from git can change it under one version number."""
    package = Path(__file__).parent.parent
    return checksum_of_files(sorted(path for name in _COMPUTING for path in (package / name).rglob("*.py")))[:12]


@functools.cache
def _library_versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return versions


def typed_command() -> list[str]:
    """What the user typed, which under torchrun or srun is not this rank's own command."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        with contextlib.suppress(psutil.Error):
            parent = psutil.Process(os.getppid()).cmdline()
            if any(word.endswith(("torchrun", "torch.distributed.run")) for word in parent[1:3]):
                return parent
    elif "SLURM_PROCID" in os.environ and os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        return ["srun", "--ntasks", os.environ["SLURM_STEP_NUM_TASKS"], sys.executable, *sys.orig_argv[1:]]
    return [sys.executable, *sys.orig_argv[1:]]


def peak_resident_bytes(status: Path = Path("/proc/self/status")) -> int:
    # getrusage also counts what the parent held when it started this process, but macOS and gVisor have no VmHWM.
    peak = re.search(rb"^VmHWM:\s*(\d+)", status.read_bytes(), re.M) if status.exists() else None
    if peak:
        return int(peak[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def memory_readings(device: torch.device) -> dict[str, float]:
    """Under Axolotl's keys. The peaks are since the process began: a reset would spoil a script's own readings."""
    if device.type == "cuda":
        stats = torch.cuda.memory_stats(device)
        active, allocated, reserved = (stats[f"{kind}_bytes.all.peak"] for kind in ("active", "allocated", "reserved"))
    elif device.type == "mps":
        active = allocated = torch.mps.current_allocated_memory()
        reserved = torch.mps.driver_allocated_memory()
    else:
        active = allocated = reserved = peak_resident_bytes()
    readings = {"max_active": active, "max_allocated": allocated, "device_reserved": reserved}
    return {f"memory/{name} (GiB)": round(count / 2**30, 3) for name, count in readings.items()}
