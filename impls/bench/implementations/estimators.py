"""The implementations of `fit`."""

from ...testing import OpInput
from ..cases.fit import FitCase, make_estimator
from ..harness.implementation import Implementation
from ..harness.timing import Call
from .backends import skip_large_python_case

_MAX_PYTHON_LOGITS = 2000


def wrap_softmax_regression(backend: str) -> Implementation:
    def bind_case(case: OpInput) -> Call:
        assert isinstance(case, FitCase)
        skip_large_python_case(backend, case.x.shape[0] * case.class_count, _MAX_PYTHON_LOGITS)
        return case.bind_estimator(make_estimator(backend))

    return Implementation(backend, "backend", bind_case)


def wrap_sklearn() -> Implementation:
    def bind_case(case: OpInput) -> Call:
        assert isinstance(case, FitCase)
        return case.get_fastest_sklearn_fit()

    return Implementation("scikit-learn", "peer", bind_case)
