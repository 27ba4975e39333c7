"""Each function in `impls.testing.CASES` matches its reference, on every backend."""

import inspect
from functools import lru_cache

import numpy as np
import pytest

import impls
from impls.testing import CASES, FUNCTIONS, OPS, get_case, linear, make_op_input, segments
from impls.testing.logits import LARGE_LAYOUTS, LAYOUTS, SMALL_LAYOUTS, make_edge_case_logits
from tests.implementations import NAMES, get_implementation
from tests.support import (
    DTYPES,
    WIDE_DTYPES,
    assert_close,
    assert_matches_reference,
    make_random_logits,
)

MAX_PAIRWISE_ELEMENTS = 2**20
VARIANTS = [op for op in OPS if op not in FUNCTIONS]
PER_ROW_LOSS_OPS = ["cross_entropy_and_grad+none", "cross_entropy_and_grad+one_hot+none"]
# Each layout and dtype needs its own compilation, so variants run on fewer of them.
VARIANT_LAYOUTS = {name: LAYOUTS[name] for name in ("medium rows", "middle axis")}


def test_every_public_function_has_a_case():
    methods = {name for name, _ in inspect.getmembers(impls.Backend, callable) if name[0] != "_"}
    assert methods == {*FUNCTIONS, *segments.FUNCTIONS, *linear.FUNCTIONS}


def make_parameters(ops, layouts, dtypes):
    """The backend varies fastest, so that all of them share one evaluation of the reference."""
    return [
        pytest.param(op, layout, dtype, name, id=f"{op}-{layout}-{dtype.__name__}-{name}")
        for op in ops
        for layout, (shape, axis) in layouts.items()
        if not get_case(op).has_pairwise_output
        or np.prod(shape) * shape[axis] < MAX_PAIRWISE_ELEMENTS
        for dtype in dtypes
        for name in NAMES
        if name != "python" or layout not in LARGE_LAYOUTS
    ]


def make_normal_logits(shape, axis, dtype):
    return make_random_logits(shape, dtype)


def make_bounded_logits(shape, axis, dtype):
    """Return logits whose exponentials, and their sum, are within float16's range."""
    return (np.tanh(make_random_logits(shape)) - np.log(shape[axis]) / 2).astype(dtype)


@lru_cache(maxsize=1)
def make_input_and_expected(op, layout, dtype, make_logits):
    shape, axis = LAYOUTS[layout]
    op_input = make_op_input(op, make_logits(shape, axis, dtype), axis)
    return op_input, list(op_input.iter_expected_blocks())


def assert_correct_and_input_unchanged(implementation_name, op_input, expected_blocks):
    inputs = [
        *op_input.arguments,
        *(value for name, value in op_input.options.items() if name != "out"),
    ]
    before = [np.asarray(value).tobytes() for value in inputs]
    result = op_input.run(get_implementation(implementation_name))
    assert_matches_reference(op_input, result, expected_blocks)
    assert [np.asarray(value).tobytes() for value in inputs] == before


@pytest.mark.parametrize(
    ("op", "layout", "dtype", "name"),
    make_parameters(FUNCTIONS, LAYOUTS, DTYPES)
    + make_parameters(PER_ROW_LOSS_OPS, SMALL_LAYOUTS, DTYPES)
    + make_parameters(PER_ROW_LOSS_OPS, LARGE_LAYOUTS, [np.float16, *WIDE_DTYPES])
    + make_parameters(
        [op for op in VARIANTS if op not in PER_ROW_LOSS_OPS], VARIANT_LAYOUTS, [np.float32]
    ),
)
def test_values_dtype_and_unchanged_input(op, layout, dtype, name):
    make_logits = make_bounded_logits if get_case(op).can_overflow else make_normal_logits
    assert_correct_and_input_unchanged(
        name, *make_input_and_expected(op, layout, dtype, make_logits)
    )


@pytest.mark.parametrize(
    ("op", "layout", "dtype", "name"),
    make_parameters(
        [name for name in FUNCTIONS if not CASES[name].can_overflow], SMALL_LAYOUTS, [np.float32]
    )
    + make_parameters(VARIANTS, VARIANT_LAYOUTS, [np.float32]),
)
def test_edge_case_rows_mixed_with_random_rows(op, layout, dtype, name):
    assert_correct_and_input_unchanged(
        name, *make_input_and_expected(op, layout, dtype, make_edge_case_logits)
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_special_value_rows(backend, function, dtype):
    assert CASES[function].special_value_rows
    for *operands, expected_result in CASES[function].special_value_rows:
        arrays = [
            np.array(operand, dtype) if isinstance(operand, list) else operand
            for operand in operands
        ]
        result = getattr(backend, function)(*arrays)
        pairs = (
            zip(result, expected_result, strict=True)
            if type(expected_result) is tuple
            else [(result, expected_result)]
        )
        for actual, expected in pairs:
            assert_close(actual, np.array(expected).astype(actual.dtype), 1e-6)
