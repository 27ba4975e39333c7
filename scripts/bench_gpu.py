"""Run the parts of `make bench-gpu`, and print their summaries.

Each part has its own process, because a CUDA error makes every later call in a process fail.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

from impls.bench.harness.names import ON_JAX_ARRAYS
from impls.bench.harness.serialization import read_report
from impls.bench.suites.device import GROUPS
from impls.cli.outputs import print_summary

PARTS = ("threads", *reversed(GROUPS))
"""The longest is last, so that a timeout affects only that one."""


def run_part(arguments: list[str], log_path: Path, timeout: float) -> bool:
    """Run `compare`, appending its tables to `log_path`. Return True if it succeeds in time."""
    command = [sys.executable, "-u", "-m", "impls.cli", "compare", *arguments]
    with log_path.open("a") as log:
        try:
            process = subprocess.run(command, stdout=log, stderr=log, timeout=timeout)
        except subprocess.TimeoutExpired:
            return False
    return process.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--output", type=Path, required=True, metavar="DIRECTORY")
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    parser.add_argument("--parts", nargs="*", choices=PARTS)
    parser.add_argument("--timeout", type=float, default=460, metavar="SECONDS")
    options, device_arguments = parser.parse_known_args()
    # The jax backend is no peer, and compiling it for each shape would take too much of the time.
    device_arguments += [f"--device={options.device}", f"--exclude={ON_JAX_ARRAYS}"]
    options.output.mkdir(parents=True, exist_ok=True)
    log_path, deadline = options.output / "bench.log", time.monotonic() + options.timeout
    failed_parts = []
    for part in options.parts or PARTS:
        start, path = time.monotonic(), options.output / f"{part}.json"
        path.unlink(missing_ok=True)
        arguments = (
            ["--threads"] if part == "threads" else [f"--workload={part}", *device_arguments]
        )
        if not run_part([f"--json={path}", *arguments], log_path, deadline - start):
            failed_parts.append(part)
        if path.exists():
            print_summary(read_report(path))
        print(f"{part} took {time.monotonic() - start:.0f} s\n", flush=True)
    if failed_parts:
        reason = "timed out or failed" if time.monotonic() > deadline else "failed"
        print(f"{', '.join(failed_parts)} {reason}: see {log_path}")
    return int(bool(failed_parts))


if __name__ == "__main__":
    raise SystemExit(main())
