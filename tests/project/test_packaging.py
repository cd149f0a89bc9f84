"""The wheel, away from the checkout."""

import ast
import os
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import onward
from support import PROJECT, tiny

# As if no extra were installed.
WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["datasets", "tensorboard", "wandb", "bitsandbytes", "obstore", "matplotlib", "trl"]))
import onward.cli.main
print(onward.__file__)
try:
    onward.cli.main.main(sys.argv[1:])
except SystemExit as end:
    assert not end.code
print(onward.evaluate("run", data="rows.jsonl"))
print(onward.train(model="run", data="pairs.jsonl", task="dpo", max_steps=1, output_dir="dpo").status)
"""


def test_the_wheel_fine_tunes_evaluates_and_runs_dpo_without_any_extra(job, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", str(tmp_path)]
    subprocess.run(build, cwd=PROJECT, check=True, capture_output=True)
    zipfile.ZipFile(tmp_path / f"onward-{onward.__version__}-py3-none-any.whl").extractall(tmp_path / "site")
    command = [sys.executable, "-c", WITHOUT_EXTRAS, "train", *tiny.flags(**job, output_dir="run")]
    rows = tiny.sum_rows(4)
    tiny.write_rows(tmp_path / "rows.jsonl", rows)
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "no"} for row in rows]
    tiny.write_rows(tmp_path / "pairs.jsonl", pairs)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    place, scores, status = result.stdout.splitlines()
    assert place == str(tmp_path / "site/onward/__init__.py") and "loss" in scores and status == "complete"
    assert (tmp_path / "site/onward/py.typed").exists() and 'class="figure"' in (
        tmp_path / "run/report.html"
    ).read_text()
    assert "trained with onward" in (tmp_path / "run/final/README.md").read_text()


def imported_packages():
    for path in PROJECT.glob("src/onward/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_every_package_that_is_imported_is_declared_with_a_floor():
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    extras = [lines for name, lines in project["optional-dependencies"].items() if name not in ("dev", "bench")]
    requirements = [Requirement(line) for lines in (project["dependencies"], *extras) for line in lines]
    declared = {canonicalize_name(one.name) for one in requirements if ">=" in str(one.specifier)}
    providers = metadata.packages_distributions() | {"fla": ["fla-core", "flash-linear-attention"]}
    outside = set(imported_packages()) - sys.stdlib_module_names - {"onward", "compression"}  # which 3.14 has
    assert {
        name for name in outside if not declared & set(map(canonicalize_name, providers.get(name, [name])))
    } == set()


def test_the_version(cli):
    assert cli("--version").stdout == f"onward, version {onward.__version__}\n"
