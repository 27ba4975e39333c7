"""asv's install command: make its environment hold exactly the requirements of one wheel.

asv reuses one environment for all commits, so a pin or an extra package would outlive the commit
that required it. This runs there as a script, and can import only the standard library.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping
from importlib import metadata

OVERRIDES_VARIABLE = "IMPLS_WITH"
"""The environment variable with requirements to install last, ignoring the project's bounds."""


def _run_pip(*arguments: str) -> str:
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet", *arguments]
    process = subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8")
    if process.returncode:  # pip has printed the error
        sys.exit(process.returncode)
    return process.stdout


def _normalize_name(package: str) -> str:
    return re.sub(r"[-_.]+", "-", package).lower()


def plan_changes(
    installed: Mapping[str, str], required: Mapping[str, str]
) -> tuple[list[str], list[str]]:
    """Return the packages to uninstall and the pins to install, from two maps of versions."""
    pins = [
        f"{name}=={version}" for name, version in required.items() if installed.get(name) != version
    ]
    return sorted(installed.keys() - required.keys() - {"pip"}), pins


def install_wheel(wheel: str) -> None:
    """`wheel` is a path, optionally followed by extras in brackets."""
    installed = {
        _normalize_name(distribution.name): distribution.version
        for distribution in metadata.distributions()
    }
    runner = f"asv-runner=={installed['asv-runner']}"
    plan = _run_pip("install", "--dry-run", "--ignore-installed", "--report=-", wheel, runner)
    required = {
        _normalize_name(item["metadata"]["name"]): item["metadata"]["version"]
        for item in json.loads(plan)["install"]
        if not item["is_direct"]
    }
    surplus, pins = plan_changes(installed, required)
    if surplus:
        _run_pip("uninstall", "--yes", *surplus)
    _run_pip("install", "--no-deps", wheel, *pins)
    if overrides := shlex.split(os.environ.get(OVERRIDES_VARIABLE, "")):
        _run_pip("install", "--no-warn-conflicts", *overrides)


if __name__ == "__main__":
    install_wheel(*sys.argv[1:])
