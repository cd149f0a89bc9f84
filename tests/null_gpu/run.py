"""Runs a command on the null GPU, which it builds first for this Python's CUDA build of torch.

    python tests/null_gpu/run.py --card t4 python -m onward doctor

It needs Linux, gcc and nm. CUDA's headers come with torch's own dependencies.
"""

import argparse
import hashlib
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

SOURCE = Path(__file__).resolve().with_name("null_gpu.c")
BUILDS = SOURCE.parents[2] / "build/null-gpu"
OTHER_NAMES = ("libcuda.so", "libnvidia-ml.so.1")

# The compute capability, the memory in MiB and the number of multiprocessors.
CARDS = {"h100": (90, 81079, 132), "24gb": (86, 24115, 82), "t4": (75, 15095, 40)}


def output_of(*command, text=None):
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def cuda_functions(site, includes):
    """Those that torch and bitsandbytes link to, and all of the driver's, which Triton looks up by name."""
    libraries = [*site.glob("torch/lib/*.so"), *site.glob("bitsandbytes/*cuda13*.so")]
    linked = output_of("nm", "--dynamic", "--undefined-only", *libraries)
    driver = output_of("gcc", "-E", *includes, "-", text="#include <cuda.h>")
    names = re.findall(r" [Uw] ((?:__cuda|cuda[A-Z]|cublas|cu[A-Z])\w*)", linked)
    return sorted({*names, *re.findall(r"CUresult\s+(cu\w+)\s*\(", driver)})


def build():
    site = Path(importlib.util.find_spec("torch").origin).parents[1]
    runtime_headers = site / "nvidia/cu13/include"
    if not runtime_headers.is_dir():
        sys.exit(f"The null GPU needs torch's build for CUDA 13, and {sys.executable} has {metadata.version('torch')}.")
    includes = [f"-I{runtime_headers}", f"-I{site}/triton/backends/nvidia/include"]  # Triton's has the folder crt
    stubs = "".join(f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in cuda_functions(site, includes))
    folder = BUILDS / hashlib.sha256(f"{site}{stubs}{SOURCE.read_text()}".encode()).hexdigest()[:12]
    if not (folder / "libcuda.so.1").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            work = Path(scratch)
            (work / "stubs.c").write_text(stubs)
            options = ["-O1", "-w", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *includes]
            output_of("gcc", *options, SOURCE, work / "stubs.c", "-o", work / "libcuda.so.1", "-ldl")
            for name in OTHER_NAMES:
                (work / name).symlink_to("libcuda.so.1")
            for name in (*OTHER_NAMES, "libcuda.so.1"):
                (work / name).replace(folder / name)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--card", choices=CARDS, default="h100")
    parser.add_argument("program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    folder = build()
    card = dict(zip(("NULLGPU_SM", "NULLGPU_MIB", "NULLGPU_CORES"), map(str, CARDS[options.card]), strict=True))
    libraries = {
        "LD_PRELOAD": f"{folder}/libcuda.so.1",
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])),
        "TRITON_LIBCUDA_PATH": str(folder),
    }
    # Caches of its own, since what Triton and Inductor learn here must never serve a real GPU.
    caches = {"TRITON_CACHE_DIR": f"{folder}/triton", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
    variables = os.environ | card | libraries | caches | {"HF_HUB_OFFLINE": "1"}
    os.execvpe(options.program, [options.program, *options.arguments], variables)


if __name__ == "__main__":
    main()
