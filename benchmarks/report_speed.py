"""Times `onward report --json --html` on logs of a million lines, and measures its peak memory.

Usage: python benchmarks/report_speed.py [--lines N] [KIND...]
"""

import argparse
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MOST_SECONDS = 10
MOST_MIB = 500

# The header, and a line.
KINDS = {
    "table": (
        "training_steps,training_tokens,training_loss,walltime,gputime,learning_rate\n",
        "{step},{tokens},{loss},{seconds},{seconds},{rate}\n",
    ),
    "json_lines": (
        "",
        '{{"step": {step}, "loss": {loss:.4f}, "lr": {rate}, "grad_norm": {norm}, "total_tokens": {tokens}}}\n',
    ),
    "nanogpt": ("", "iter {step}: loss {loss:.4f}, time {milliseconds:.2f}ms, mfu 41.07%\n"),
    "megatron": (
        "",
        "[default7]: iteration {step:8d}/ 2000000 | consumed samples: {step:12d} | consumed tokens: {tokens:12d} | "
        "elapsed time per iteration (ms): {milliseconds:.1f} | learning rate: {rate:.3E} | global batch size:   192 | "
        "lm loss: {loss:.6E} | grad norm: {norm:.3f} | number of skipped iterations:   0 | TFLOPs: 151.49 |\n",
    ),
    "memory_trace": ("", "{milliseconds}\n"),
}


def write_log(path: Path, kind: str, lines: int) -> None:
    header, line = KINDS[kind]
    noise = random.Random(0)
    with path.open("w") as file:
        file.write(header)
        for step in range(1, lines + 1):
            file.write(
                line.format(
                    step=step,
                    tokens=4096 * step,
                    loss=2 + 8 / math.sqrt(step) + noise.gauss(0, 0.03),
                    seconds=0.2317 * step,
                    milliseconds=noise.gauss(230, 5),
                    rate=3e-4 * (1 + math.cos(math.pi * step / 2e6)) / 2,
                    norm=noise.uniform(0.5, 1.5),
                )
            )


def measure(log: Path, lines: int) -> tuple[float, float, float]:
    """Wall seconds, processor seconds, and MiB resident at the peak."""
    command = [sys.executable, "-m", "onward", "report", str(log), "--json", "--html", str(log.with_suffix(".html"))]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    seconds = time.perf_counter() - started
    (run,) = json.loads(output)["runs"]
    if run.get("samples", run["points"]) != lines:
        raise SystemExit(f"{log.name}: the report does not count {lines:,} lines")
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join(KINDS))
    parser.add_argument("--lines", type=int, default=1_000_000)
    arguments = parser.parse_args()
    within_bounds = True
    print("| Log | File, MiB | Seconds | Processor seconds | Peak, MiB |\n|---|---|---|---|---|")
    for kind in arguments.kinds or KINDS:
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder, kind)
            write_log(log, kind, arguments.lines)
            seconds, processor, peak = measure(log, arguments.lines)
            print(f"| {kind} | {log.stat().st_size / 2**20:.0f} | {seconds:.1f} | {processor:.1f} | {peak:.0f} |")
        within_bounds &= seconds < MOST_SECONDS and peak < MOST_MIB
    return 0 if within_bounds else 1


if __name__ == "__main__":
    sys.exit(main())
