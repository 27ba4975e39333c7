import atexit
import gc
import os

import jax
import pytest
from hypothesis import HealthCheck, settings

import impls
from impls.backends import CPU_NAMES, NAMES
from impls.core.backend import UnsupportedOpError
from tests.backends.triton.interpreter import enable_interpreter
from tests.slow_tests import mark_slow_tests
from tests.support import ROOT

COMPLETE_BACKENDS = {"python", "numpy", "numba", "jax", "triton"}

enable_interpreter()

jax.config.update("jax_num_cpu_devices", 4)  # for sharded arrays
# Compilation dominates an uncached run. Subprocesses get the cache through the environment.
for name, value in {
    "jax_compilation_cache_dir": str(ROOT / ".jax_cache"),
    "jax_persistent_cache_min_compile_time_secs": 0,
}.items():
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # test processes share a GPU

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Stop the garbage collector from scanning every imported module and collected test."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # PyTorch's Triton reports frozen objects as leaks
        gc.set_threshold(50_000)
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # before -m deselects
def pytest_collection_modifyitems(items):
    mark_slow_tests(items)


def pytest_report_header():
    return f"the jax backend runs on: {jax.devices()[0].device_kind}"


@pytest.fixture(scope="session", params=CPU_NAMES)
def backend(request):
    """Every backend for the CPU. One that does not load is an error, never a skip."""
    return impls.backend(request.param)


@pytest.fixture(scope="session", params=[name for name in CPU_NAMES if name != "python"])
def fast_backend(request):
    """Every backend but python, which is too slow for large input."""
    return impls.backend(request.param)


def skip_if_unsupported(item):
    """Skip a test for a backend that lacks its op. The complete backends may never lack one."""
    try:
        return (yield)
    except UnsupportedOpError as error:
        if any(f"the {name} backend" in str(error) for name in set(NAMES) - COMPLETE_BACKENDS):
            pytest.skip(str(error))
        raise


pytest_runtest_setup = pytest_runtest_call = pytest.hookimpl(wrapper=True)(skip_if_unsupported)
