"""onward's dependencies for a GPU machine with no network, whose image has torch and transformers but not the rest.

    python benchmarks/gpu_packages.py 3.12     # with a network: download them into wheels/, for that Python

check_gpu.py then installs what its machine lacks from there into build/, and leaves that machine's Python as it is.
"""

import os
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
WHEELS = PROJECT / "wheels"
SITE = PROJECT / "build" / f"site-{sys.implementation.cache_tag}"

# These are large, or tied to the image's own torch.
IN_THE_IMAGE = ("torch", "transformers", "peft", "huggingface-hub", "tokenizers", "safetensors", "numpy", "pyarrow")
PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_17_x86_64", "manylinux2014_x86_64")


def requirements() -> dict[str, str]:
    """By name."""
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    return {re.match(r"[\w.-]+", line)[0]: line for line in [*project["dependencies"], "pytest"]}


def is_met(line: str) -> bool:
    from packaging.requirements import Requirement  # which comes with transformers

    wanted = Requirement(line)
    if wanted.marker and not wanted.marker.evaluate():
        return True
    found = next(iter(metadata.distributions(name=wanted.name, path=[str(SITE), *sys.path])), None)
    return found is not None and wanted.specifier.contains(found.version, prereleases=True)


def pip(*arguments: object) -> int:
    return subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=False).returncode


def python_path() -> str:
    """A PYTHONPATH with the clone's onward and all that it needs."""
    if not any(metadata.distributions(name="transformers")):
        sys.exit(f"{sys.executable} has no transformers. Name the Python that has torch, as PYTHON=...")
    missing = {name: line for name, line in requirements().items() if not is_met(line)}
    if large := [line for name, line in missing.items() if name in IN_THE_IMAGE]:
        sys.exit(f"{sys.executable} lacks {', '.join(large)}. Use an image that has them.")
    options = ("--no-index", "--find-links", WHEELS, "--target", SITE, "--upgrade", "--no-warn-conflicts")
    if missing and (not WHEELS.is_dir() or pip("install", *options, *missing.values())):
        sys.exit(
            f"{sys.executable} lacks {', '.join(missing)}. With a network, run `pip install . pytest`. "
            f"Without one, run `make gpu-wheels GPU_PYTHON={sys.version_info.major}.{sys.version_info.minor}` "
            "elsewhere, and bring its folder wheels/ here."
        )
    return os.pathsep.join(filter(None, [str(PROJECT / "src"), str(SITE), os.environ.get("PYTHONPATH")]))


def download(python_version: str) -> int:
    options = ["--dest", WHEELS, "--only-binary=:all:", "--python-version", python_version]
    options += [f"--platform={platform}" for platform in PLATFORMS]
    return pip("download", *options, *(line for name, line in requirements().items() if name not in IN_THE_IMAGE))


if __name__ == "__main__":
    sys.exit(download(sys.argv[1]))
