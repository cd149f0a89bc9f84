"""The wheel, away from the checkout."""

import os
import subprocess
import sys
import zipfile

import onward
from support import PROJECT, tiny

# As if no extra were installed.
WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["datasets", "tensorboard", "wandb", "bitsandbytes", "obstore", "matplotlib", "trl"]))
import onward.cli.main
print(onward.__file__)
onward.cli.main.main(sys.argv[1:])
"""


def test_the_wheel_trains_and_writes_its_report_without_any_extra(job, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", str(tmp_path)]
    subprocess.run(build, cwd=PROJECT, check=True, capture_output=True)
    zipfile.ZipFile(tmp_path / f"onward-{onward.__version__}-py3-none-any.whl").extractall(tmp_path / "site")
    command = [sys.executable, "-c", WITHOUT_EXTRAS, "train", *tiny.flags(**job, output_dir="run")]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.strip() == str(tmp_path / "site/onward/__init__.py")
    assert (tmp_path / "site/onward/py.typed").exists() and 'class="figure"' in (
        tmp_path / "run/report.html"
    ).read_text()
    assert "trained with onward" in (tmp_path / "run/final/README.md").read_text()


def test_the_version(cli):
    assert cli("--version").stdout == f"onward, version {onward.__version__}\n"
