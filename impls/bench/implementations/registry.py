"""Look up the bundled implementations by name: the backends, and the modules of `impls.contrib`."""

import importlib
import pkgutil
from functools import partial
from pathlib import Path
from types import ModuleType

import impls

from ...testing import UnsupportedError
from ..harness.implementation import Implementation
from ..harness.names import is_contrib
from .backends import wrap_backend
from .candidates import wrap_module

_CONTRIB_DIRECTORY = Path(__file__).parents[2] / "contrib"

CONTRIB_NAMES = [
    f"contrib.{module.name}"
    for module in pkgutil.iter_modules([str(_CONTRIB_DIRECTORY)])
    if not module.name.startswith("_")
]
"""Under asv, these are the checkout's. One that the measured commit lacks is skipped."""


def _import_contrib(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"impls.{name}")
    except ModuleNotFoundError as error:
        if error.name not in ("impls.contrib", f"impls.{name}"):
            raise
        raise UnsupportedError(f"has no {name}") from None


def has_function(name: str, function_name: str) -> bool:
    """Return False only for a contrib module that imports but lacks the function."""
    try:
        return not is_contrib(name) or hasattr(_import_contrib(name), function_name)
    except Exception:  # the benchmark reports the error when it calls the module
        return True


def get_implementation(name: str) -> Implementation:
    """Return a backend or contrib module. If it is unavailable, binding it raises."""
    if is_contrib(name):
        return wrap_module(name, partial(_import_contrib, name))
    return wrap_backend(name)


def require_implementation(name: str) -> Implementation:
    """Like `get_implementation`, but raise now for an unknown name or a backend that won't load."""
    if not is_contrib(name):
        impls.backend(name)
    elif name not in CONTRIB_NAMES:
        raise ValueError(f"there is no {name}: choose from {', '.join(CONTRIB_NAMES)}")
    return get_implementation(name)
