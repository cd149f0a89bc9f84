"""The other commands, on ranks."""

import json

from support import scenarios, tiny
from support.ranks import on_ranks


def test_profile_and_plan_under_fsdp(cli, short_job, tmp_path):
    flags = tiny.flags(**short_job | {"max_steps": 3}, parallel="fsdp", output_dir=tmp_path)
    profiled = on_ranks(2, scenarios.command, "profile", *flags).expect(0)
    assert not profiled.outputs[1]
    traces = {path.name for path in tmp_path.glob("profile/memory_trace*")}
    assert traces == {"memory_trace.csv", "memory_trace.rank1.csv"}

    plan = json.loads(cli("plan", *flags, "--nproc-per-node", 2, "--json").stdout)
    assert (plan["ranks"], plan["settings"]["parallel"]) == (2, "fsdp")
