"""The list of backends, each imported on first use, and their order of preference."""

import warnings
from collections.abc import Iterator
from functools import cache

from impls.backends import NAMES
from impls.core import loading
from impls.core.backend import BackendImplementation

_PREFERENCES = {
    ("numpy", "cpu"): ("numba", "numpy"),
    ("torch", "cpu"): ("numba", "numpy"),
    ("torch", "cuda"): ("triton",),
    ("jax", "cpu"): ("numba", "jax"),
}
"""For a framework and a device type, the backends that the top-level functions try, in order."""


@cache
def load_backend(name: str) -> BackendImplementation:
    if name not in NAMES:
        raise ValueError(f"unknown backend {name!r}: choose from {', '.join(NAMES)}")
    backend = loading.import_module(f"{__package__}.{name}").BACKEND
    backend.check_available()
    return backend


def _get_load_error(name: str) -> Exception | None:
    try:
        load_backend(name)
    except Exception as error:  # a broken installation can raise anything
        return error
    return None


def available_backends() -> list[str]:
    """Return the names of the backends that load here, of python, numpy, numba, jax, triton."""
    return [name for name in NAMES if not _get_load_error(name)]


def iter_preferred_names(framework: str, device: str) -> Iterator[str]:
    """Yield the preferred backends that load. The jax backend serves all of JAX's devices."""
    names: tuple[str, ...] = _PREFERENCES.get(
        (framework, device), ("jax",) if framework == "jax" else ()
    )
    for name in names:
        if name == names[-1] or _load_or_warn(name, names[-1]):
            yield name


def has_preferred_backend(framework: str, device: str) -> bool:
    """Unlike `iter_preferred_names`, this loads no backend."""
    return (framework, device) in _PREFERENCES


def get_default_name() -> str:
    """Return the backend that the top-level functions prefer for NumPy arrays."""
    return next(iter_preferred_names("numpy", "cpu"))


@cache
def _load_or_warn(name: str, fallback_name: str) -> bool:
    if error := _get_load_error(name):
        message = f"impls is using its slower {fallback_name} backend, as {name}'s did not load"
        warnings.warn(f"{message}: {error!r}", stacklevel=2)
    return error is None
