"""Decides which tests get the marker `slow`: `make test-slow` runs those, and `make test` the rest.

A test is slow if it calls `run_python`, needs the browser, or is excluded by one of the tables.
"""

from collections import Counter
from fnmatch import fnmatchcase
from math import inf

ALL, FIRST, NONE = inf, 1, 0
"""How many of a test function's parameter combinations `make test` runs, for each backend."""

LIMIT_BY_BACKEND = {
    "jax": FIRST,  # JAX traces every new shape and dtype, even if its executable is cached
    "xla": FIRST,
    "triton": NONE,  # the interpreter
}
LIMIT_BY_PATTERN = {
    # Other compilation targets, several processes, and asv.
    "tests/backends/numba/test_cache.py": NONE,
    "tests/backends/numba/test_cpu_targets.py": NONE,
    "tests/backends/numba/test_loading.py": NONE,
    "tests/backends/numba/test_threads.py::*release_the_gil": ALL,
    "tests/backends/numba/test_threads.py": NONE,
    "tests/bench/*child_process": NONE,
    "tests/bench/*real_workers": NONE,
    "tests/benchmarks/test_asv_suite.py": NONE,
    "tests/compatibility/test_exported_programs.py": NONE,
    "tests/kinds/jax/test_sharding.py": NONE,
    "tests/kinds/test_dask.py::*cluster": NONE,
    "tests/kinds/torch/distributed/": NONE,
    # The Triton interpreter.
    "tests/backends/triton/test_tensors.py": FIRST,
    "tests/backends/triton/": NONE,
    # torch.compile.
    "tests/kinds/torch/test_compile.py::test_values_and_gradients": FIRST,
    "tests/kinds/torch/*compil": NONE,
    # Each case traces a JAX program, runs finite differences or fits a model.
    "tests/kinds/jax/": FIRST,
    "tests/kinds/torch/*finite_differences": FIRST,
    "tests/kinds/torch/*second_derivatives": FIRST,
    "tests/ops/test_derivatives.py": FIRST,
    "tests/regression/test_convergence.py": FIRST,
    # Each case runs a whole `check` or `compare`.
    "tests/cli/test_candidate_paths.py": NONE,
    "tests/cli/test_check.py::test_failure_shows": ALL,
    "tests/cli/test_check.py": NONE,
    "tests/cli/test_compare_candidates.py": NONE,
    "tests/cli/test_compare_device.py": NONE,
    "tests/cli/test_compare_inside.py": NONE,
    "tests/cli/test_compare_programs.py": NONE,
    "tests/cli/test_c": FIRST,
    "tests/testing/": FIRST,
    # Exhaustive loops, and rows of millions of elements.
    "tests/cli/*every_single_mutation": NONE,
    "tests/contract/*error_does_not_grow": NONE,
}
"""The first glob that matches the start of a test's node ID applies."""
NEVER_SLOW = ["tests/contract/test_known_values.py", "*contrib"]
"""These patterns override both tables."""

_BACKEND_PARAMETERS = ("backend", "fast_backend", "host_backend", "name")


def _get_function_id(item):
    return item.nodeid.partition("[")[0]


def _match_pattern(item, pattern):
    return fnmatchcase(_get_function_id(item), f"{pattern}*")


def _get_limited_backend(item):
    """Return the key of `LIMIT_BY_BACKEND` that `item` is parametrized with, or None."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    values = (parameters.get(name) for name in _BACKEND_PARAMETERS)
    return next((v for v in values if isinstance(v, str) and v in LIMIT_BY_BACKEND), None)


def _get_limit(item, backend):
    if any(_match_pattern(item, pattern) for pattern in NEVER_SLOW):
        return ALL
    calls_run_python = hasattr(item, "function") and "run_python" in item.function.__code__.co_names
    if calls_run_python or "browser_page" in item.fixturenames:
        return NONE
    limits = (limit for pattern, limit in LIMIT_BY_PATTERN.items() if _match_pattern(item, pattern))
    return min(next(limits, ALL), LIMIT_BY_BACKEND.get(backend, ALL))


def mark_slow_tests(items):
    counts, limits = Counter(), {}
    for item in items:
        backend = _get_limited_backend(item)
        key = _get_function_id(item), backend
        if key not in limits:
            limits[key] = _get_limit(item, backend)
        counts[key] += 1
        if counts[key] > limits[key]:
            item.add_marker("slow")
