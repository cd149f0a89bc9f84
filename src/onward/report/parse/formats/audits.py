"""The lines that `onward audit` prints, one for each seed and scenario."""

import re

from onward.report.parse.log_file import LogFile
from onward.report.parse.run_log import AuditCase, RunLog

FORMAT = "audit"
_PAIR = re.compile(r"\b(seed|scenario|exact|first_divergent_step)=([^\s,;|\"]+)")


def read(source: LogFile) -> list[RunLog] | None:
    if not any(map(_case, source.head)):
        return None
    return [RunLog(source.name, FORMAT, cases=tuple(case for line in source.lines() if (case := _case(line))))]


def _case(line: str) -> AuditCase | None:
    pairs = dict(_PAIR.findall(line))
    exact = pairs.get("exact", "").lower()
    if "scenario" not in pairs or exact not in ("true", "false"):
        return None
    step = pairs.get("first_divergent_step", "")
    diverged = int(step) if re.fullmatch("[0-9]{1,15}", step) else None
    return AuditCase(pairs.get("seed", ""), pairs["scenario"], exact == "true", diverged)
