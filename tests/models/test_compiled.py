"""Compiled regions."""

import os
import shutil

import pytest

import onward
from support import tiny


@pytest.mark.skipif(shutil.which("g++") is None, reason="there is no C++ compiler")
def test_a_compiled_run_takes_the_eager_steps_and_resumes_exactly_from_an_empty_cache(job, tmp_path):
    """The resumed process meets other shapes first, and compiles anew."""
    settings = job | {"max_steps": 4, "activation_checkpointing": 0.5}
    onward.train(**settings, compile=False, output_dir=tmp_path / "eager")
    onward.train(**settings, compile=True, output_dir=tmp_path / "whole")
    onward.train(**settings, compile=True, stop_at_step=2, output_dir=tmp_path / "resumed")
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    result = tiny.run_onward(
        "train", *tiny.flags(**settings, compile=True, output_dir=tmp_path / "resumed"), env=environment
    )
    assert result.returncode == 0 and "bit for bit" in result.stderr, result.stderr
    assert list(tmp_path.glob("cache/**/*.so"))
    assert tiny.last_state(tmp_path / "resumed") == tiny.last_state(tmp_path / "whole")
    for key in ("loss", "grad_norm"):
        assert tiny.losses(tmp_path / "whole", key) == pytest.approx(tiny.losses(tmp_path / "eager", key), rel=1e-4)


def test_without_a_compiler_auto_says_so_and_true_is_refused(cli, job, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    flags = tiny.flags(**job | {"max_steps": 1})
    assert "no C++ compiler" in cli("train", *flags, "--output-dir", tmp_path / "auto").stderr
    assert cli("train", *flags, "--compile", "--output-dir", tmp_path / "forced").returncode == 2
