"""The benchmarks' parameters include every function, dtype and implementation."""

from ast import literal_eval

import pytest

from impls.backends import CPU_NAMES
from impls.bench.conformance.accuracy import LOGIT_STDDEVS
from impls.bench.conformance.overflow import OP_GROUPS
from impls.bench.harness.workload import DTYPES
from impls.bench.implementations.registry import CONTRIB_NAMES
from impls.testing import CASES, FUNCTIONS, segments
from tests.support import run_python

STABLE_FUNCTIONS = [name for name, case in CASES.items() if not case.can_overflow]
EXPECTED_VALUES = {
    ("correctness.Overflow.track_overflow", "direction"): OP_GROUPS,
    ("correctness.Overflow.track_overflow", "dtype"): DTYPES,
    ("correctness.Accuracy.track_worst_error", "function"): STABLE_FUNCTIONS,
    ("correctness.Accuracy.track_worst_error", "backend"): [*CPU_NAMES, *CONTRIB_NAMES],
    ("correctness.SegmentAccuracy.track_worst_error", "function"): segments.FUNCTIONS,
    ("correctness.Spread.track_error", "spread"): LOGIT_STDDEVS,
}


def get_values(benchmark, parameter_name):
    texts = benchmark["params"][benchmark["param_names"].index(parameter_name)]
    return [*map(literal_eval, texts)]


@pytest.mark.parametrize(("name", "parameter_name"), EXPECTED_VALUES)
def test_correctness_parameters_match_the_package(suite, name, parameter_name):
    assert get_values(suite[name], parameter_name) == list(EXPECTED_VALUES[name, parameter_name])


def test_every_function_is_timed(suite):
    benchmarks = suite["speed.Functions.time_call"], suite["speed.Jacobian.time_call"]
    timed_functions = [name for item in benchmarks for name in get_values(item, "function")]
    assert sorted(timed_functions) == sorted(FUNCTIONS)


def test_correctness_module_imports_neither_numpy_nor_impls():
    modules = run_python("import sys, benchmarks.correctness; print(*sys.modules)").split()
    assert "benchmarks.base" in modules and not {"numpy", "impls"} & {*modules}
