"""Describe the processor, the platform and the installed package versions."""

import math
import os
import platform
import re
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil

DEPENDENCIES = ("numpy", "numba", "llvmlite", "jax")
_PACKAGES = (
    "softmax-impls",
    *DEPENDENCIES,
    "scipy",
    "torch",
    "onnxruntime",
    "triton",
    "liger-kernel",
)


def count_cores() -> int:
    """Return the number of logical CPUs on which this process may run."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else psutil.cpu_count()


def _get_processor_name() -> str:
    with suppress(OSError):  # on Linux, platform.processor() does not give the model
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def get_installed_versions() -> dict[str, str]:
    versions = {}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def encode_version(version: str | None) -> float:
    """Encode "0.68.1" as 68001, since asv stores only numbers.

    A pre-release is 0.5 less than its release, and None is NaN.
    """
    if not (match := re.match(r"(\d+)\.(\d+)(?:\.(\d+))?(a|b|rc|\.dev)?", version or "")):
        return math.nan
    major, minor, micro = (int(part or 0) for part in match.groups()[:3])
    return (major * 1000 + minor) * 1000 + micro - 0.5 * bool(match[4])


def decode_version(number: float) -> str:
    if not 0 < number < 1e12:
        raise ValueError(f"{number} is not an encoded version")
    release = math.ceil(number)
    text = f"{release // 10**6}.{release // 1000 % 1000}.{release % 1000}"
    return text if release == number else f"{text} (pre-release)"


def describe_machine() -> dict[str, str]:
    return {
        "processor": _get_processor_name(),
        "cores": str(count_cores()),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        **get_installed_versions(),
    }
