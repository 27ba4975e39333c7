"""Selects the backend that runs a spec."""

from impls.backends import registry
from impls.core.backend import BackendImplementation, UnsupportedOpError
from impls.core.spec import OpSpec
from impls.ops import OP_SCHEMAS

AUTO = "auto"
"""The backend name of the top-level functions, which follow the registry's preferences."""


def select_backend(backend_name: str, spec: OpSpec) -> BackendImplementation | None:
    """Return the first candidate that supports `spec`, or None to run the op's decomposition."""
    is_auto, has_device = backend_name == AUTO, False
    names = (
        registry.iter_preferred_names(spec.framework, spec.device) if is_auto else [backend_name]
    )
    for backend in map(registry.load_backend, names):
        if backend.supports_device(spec):
            if backend.supports(spec):
                return backend
            has_device = True
    unsupported = (
        "no backend supports" if is_auto else f"the {backend_name} backend does not support"
    )
    if not has_device:
        raise TypeError(f"{spec.logits.name} is on the device {spec.device}, which {unsupported}")
    if OP_SCHEMAS[spec.op_name].decomposition is None:
        raise UnsupportedOpError(f"{unsupported} this call of {spec.op_name}")
    return None


def get_array_library(backend_name: str) -> str | None:
    """Return the library whose arrays a named backend computes on."""
    return None if backend_name == AUTO else registry.load_backend(backend_name).array_library
