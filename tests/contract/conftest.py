import pytest

from impls import backends
from tests.implementations import NAMES, get_implementation


@pytest.fixture(scope="session", params=NAMES)
def backend(request):
    """The contract also applies to PyTorch tensors and JAX arrays."""
    return get_implementation(request.param)


@pytest.fixture(scope="session", params=[name for name in NAMES if name != "python"])
def fast_backend(request):
    return get_implementation(request.param)


@pytest.fixture(scope="session", params=backends.NAMES)
def host_backend(request):
    """Every backend on NumPy arrays, which is what a NumPy generator or seed needs."""
    return get_implementation(request.param)
