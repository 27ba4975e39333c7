"""The checks pass correct code, and the backends pass them strictly."""

import pytest
import torch  # noqa: F401  # gradients are tested only if it is imported

import impls
from impls.backends import CPU_NAMES
from impls.testing import FUNCTIONS, assert_conforms, linear, segments
from tests.testing.correct import IMPLEMENTATIONS

OPS = (*FUNCTIONS, *segments.FUNCTIONS, *linear.FUNCTIONS)
ON_JAX = [name for name in IMPLEMENTATIONS if name.startswith(("jax", "optax"))]


def get_shapes(op):
    """One shape limits the compilation time. `make test-large` runs all of them."""
    return [(7, 9, 33) if op in linear.FUNCTIONS else (7, 33)]


@pytest.mark.parametrize("name", IMPLEMENTATIONS)
def test_correct_implementation_passes_the_quick_checks(name):
    op, function = IMPLEMENTATIONS[name]
    shapes = get_shapes(op) if name in ON_JAX else ()
    report = assert_conforms(function, op, dtypes=["float32"], shapes=shapes, quick=True)
    is_differentiable = name.startswith(("torch", "jax", "optax")) and op != "sample"
    assert report.has_tested_gradients or not is_differentiable


@pytest.mark.large
@pytest.mark.parametrize("name", IMPLEMENTATIONS)
def test_correct_implementation_passes(name):
    op, function = IMPLEMENTATIONS[name]
    assert assert_conforms(function, op).max_row_length > 2**17


@pytest.mark.parametrize("op", OPS)
def test_default_backend_passes_the_quick_checks_strictly(op):
    function, shapes = getattr(impls, op), get_shapes(op) if op in linear.FUNCTIONS else ()
    report = assert_conforms(
        function, op, dtypes=["float32"], shapes=shapes, quick=True, strict=True
    )
    assert report.status == "PASS"


@pytest.mark.parametrize("name", CPU_NAMES)
def test_softmax_of_each_backend_passes_strictly(name):
    softmax, shapes = impls.backend(name).softmax, get_shapes("softmax")
    assert assert_conforms(softmax, dtypes=["float32"], shapes=shapes, strict=True).status == "PASS"


@pytest.mark.large
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("name", CPU_NAMES)
def test_each_backend_passes_strictly(name, op):
    function = getattr(impls.backend(name), op)
    report = assert_conforms(function, op, quick=name in ("python", "jax"), strict=True)
    assert report.status == "PASS"
