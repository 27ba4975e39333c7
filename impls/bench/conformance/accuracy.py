"""Measure an implementation's error in ULP. Every value is finite, so that asv can track it."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from ...testing import OpInput, UnsupportedError, get_case, make_op_input
from ...testing.accuracy import MAX_ULPS, get_dtype
from ...testing.logits import make_small_term_rows
from ..harness.implementation import Implementation
from ..harness.results import ErrorCurve
from ..harness.workload import Workload

LOGIT_STDDEVS = [0.1, 0.3, 1.0, 3.0, 10.0, 30.0]


def measure_row_errors(implementation: Implementation, case: OpInput) -> np.ndarray:
    """Return each row's maximum error. An exception gives every row the capped error."""
    try:
        return case.compute_row_errors(implementation.evaluate(case))
    except UnsupportedError:
        raise
    except Exception, SystemExit:
        return np.full(case.x.size // case.row_length, MAX_ULPS)


def measure_max_error(implementation: Implementation, op: str, dtype: str) -> float:
    """Return the maximum error over short, medium and very long rows, on both axes."""
    workloads = Workload((256, 5), dtype), Workload((8, 100), dtype), Workload((100, 24), dtype, 0)
    cases = [
        make_op_input(op, workload.make_logits(stddev), workload.axis)
        for workload in workloads
        for stddev in (1, 10)
    ]
    if not get_case(op).has_pairwise_output:
        cases += [
            make_op_input(op, make_small_term_rows(get_dtype(dtype), axis), axis)
            for axis in (-1, 0)
        ]
    return max(float(measure_row_errors(implementation, case).max()) for case in cases)


def measure_softmax_error(implementation: Implementation, dtype: str, stddev: float) -> float:
    case = make_op_input("softmax", Workload((32, 1000), dtype).make_logits(stddev))
    return float(measure_row_errors(implementation, case).max())


def measure_error_curves(implementations: Iterable[Implementation]) -> list[ErrorCurve]:
    curves = []
    for implementation in implementations:
        with suppress(UnsupportedError):
            errors = [
                measure_softmax_error(implementation, "float32", stddev) for stddev in LOGIT_STDDEVS
            ]
            curves.append(ErrorCurve(implementation.name, "float32", LOGIT_STDDEVS, errors))
    return curves
