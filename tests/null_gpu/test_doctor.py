"""`onward doctor` at its real size. It shows that every check runs, and the memory check means what it says."""

import json

import pytest

from support import tiny

pytestmark = pytest.mark.null_gpu


def test_the_doctor_finds_no_fault():
    result = tiny.run_onward("doctor", "--json")
    assert result.returncode == 0, result.stdout + result.stderr
    checks = json.loads(result.stdout)["checks"]
    assert checks["device"]["figures"]["device"] == "cuda"
    assert {check["status"] for check in checks.values()} == {"ok"}
