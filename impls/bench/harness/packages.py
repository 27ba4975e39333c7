"""Find and import optional dependencies."""

import importlib
from collections.abc import Iterable
from importlib.util import find_spec
from types import ModuleType

from ...testing import UnsupportedError


def find_missing(packages: Iterable[str]) -> list[str]:
    return [package for package in packages if find_spec(package) is None]


def format_install_hint(packages: Iterable[str]) -> str:
    return f"Install with: pip install {' '.join(packages)}"


def require_packages(feature: str, packages: Iterable[str]) -> None:
    """Raise ImportError, naming `feature`, unless all `packages` are installed."""
    if missing := find_missing(packages):
        raise ImportError(f"{feature} needs {', '.join(missing)}. {format_install_hint(missing)}")


def require_dtypes(dtypes: Iterable[str | None]) -> None:
    if "bfloat16" in dtypes:
        require_packages("bfloat16", ["ml_dtypes"])


def import_or_skip(package: str) -> ModuleType:
    """Import `package`, or raise `UnsupportedError` so that the measurement is skipped."""
    if find_missing([package]):
        raise UnsupportedError(f"needs {package}. {format_install_hint([package])}")
    return importlib.import_module(package)
