"""A kernel definition is correct on every schedule, or is rejected before any code is emitted."""

import hashlib
from pathlib import Path

import numpy as np
import pytest

import impls
from impls.backends.numba.codegen import cpu
from impls.backends.numba.codegen.values import maximum, select
from impls.backends.numba.ir.elementary import exp, log
from impls.backends.numba.ir.reductions import Gather, KahanSum, Max, Reduction
from impls.backends.numba.ir.tracing import IsLabelIndex, KernelDefinitionError, select_unlikely
from impls.backends.numba.kernels import definitions
from impls.backends.numba.kernels.config import Schedule
from impls.backends.numba.launch.explain import plan_call
from impls.backends.numba.launch.runner import KernelRunner
from impls.core.dtypes import FLOAT32
from impls.core.spec import Operand, OperandLayout, OpSpec
from impls.core.types import unpack_results
from impls.dispatch.table import call_op
from impls.ops import OP_SCHEMAS
from impls.testing import FUNCTIONS
from tests.backends.numba.kernel_calls import KernelCall, allocate_aligned_like
from tests.support import make_labels, make_random_logits

INNER, OUTER, TRANSPOSED, UNROLLED_INNER, UNROLLED_OUTER = Schedule
SCHEDULE_CASES = {
    # The shape, the axis, and the config fields that the planner must choose for them.
    "inner, within a vector": ((3, 3), 1, {"schedule": INNER, "overlaps_tail": 0}),
    "inner, tiled": (
        (100, 77),
        1,
        {"schedule": INNER, "has_single_row_tiles": 0, "overlaps_tail": 1},
    ),
    "inner, single rows": (
        (6, 5003),
        1,
        {"schedule": INNER, "has_single_row_tiles": 1, "is_split": 0},
    ),
    "inner, split": ((1, 13 * 2**16 + 1), 1, {"schedule": INNER, "is_split": 1}),
    "inner, nontemporal": ((40, 96), 1, {"schedule": INNER}),
    "outer": ((77, 100), 0, {"schedule": OUTER, "is_split": 0}),
    "outer, prefetched": ((300, 301), 0, {"schedule": OUTER, "prefetches_columns": 1}),
    "outer, split": ((30001, 7), 0, {"schedule": OUTER, "is_split": 1}),
    "outer, nontemporal": ((17, 1024), 0, {"schedule": OUTER}),
    "transposed": ((99, 7), 1, {"schedule": TRANSPOSED}),
    "transposed, scalar copy": ((99, 3), 1, {"schedule": TRANSPOSED}),
    "unrolled outer": ((6, 1027), 0, {"schedule": UNROLLED_OUTER}),
    "unrolled inner": ((1027, 6), 1, {"schedule": UNROLLED_INNER}),
}
SOURCE_HASH = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]
"""The kernel cache identifies a definition by its name, and does not hash this file."""


class ScheduleCase:
    def __init__(self, name, monkeypatch):
        self.shape, self.axis, self._expected_config = SCHEDULE_CASES[name]
        self._is_nontemporal, self._monkeypatch = "nontemporal" in name, monkeypatch
        monkeypatch.setattr(cpu, "L2_BYTES", 2**19)
        monkeypatch.setattr(cpu, "L3_BYTES", 0 if self._is_nontemporal else 2**40)

    def run(self, spec, *arguments):
        """Check that the planner chooses this case's config, and run the call."""
        plan = plan_call(spec, *arguments)
        expected = dict(self._expected_config)
        if plan.signature.graph.is_memory_bound:  # it has single-row tiles for all but short rows
            expected.pop("has_single_row_tiles", None)
        assert {name: getattr(plan.config, name) for name in expected} == expected
        *inputs, out = arguments
        if np.shape(out) == self.shape and not any(value is out for value in inputs):
            assert plan.config.uses_nontemporal_stores == self._is_nontemporal
        return KernelRunner(spec)(*arguments)

    def run_definition(self, definition, **arrays):
        """The last of `arrays` is the output."""
        name = f"{definition.__name__}_{SOURCE_HASH}"
        self._monkeypatch.setattr(definitions, name, definition, raising=False)
        *inputs, out = (
            Operand(
                key,
                OperandLayout.PER_ELEMENT if array.ndim == 2 else OperandLayout.PER_ROW,
                array.dtype,
                position,
            )
            for position, (key, array) in enumerate(arrays.items())
        )
        outputs = (out._replace(is_output=True),)
        spec = OpSpec(name, 2, (self.axis,), FLOAT32, FLOAT32, tuple(inputs), outputs)
        return self.run(spec, *arrays.values())

    def expand_dims(self, per_row_values):
        return np.expand_dims(per_row_values, self.axis)


@pytest.fixture(params=SCHEDULE_CASES)
def case(request, monkeypatch):
    return ScheduleCase(request.param, monkeypatch)


def compute_softmax(z, axis):
    terms = np.exp(z - z.max(axis, keepdims=True))
    return terms / terms.sum(axis, keepdims=True)


def test_a_per_row_value_before_the_first_pass(case):
    def scaled_softmax_kernel(rows, x, temperature, out):
        z = x * (1 / temperature)
        [row_max] = rows.reduce(Max(z))
        [total] = rows.reduce(KahanSum(exp(z - row_max)))
        rows.write(out, exp(z - row_max) / total)

    x, row_count = make_random_logits(case.shape, stddev=30), case.shape[1 - case.axis]
    temperature = 2 ** np.random.default_rng(0).integers(-4, 2, row_count).astype("f4")
    out = allocate_aligned_like(x)
    y = case.run_definition(scaled_softmax_kernel, x=x, temperature=temperature, out=out)
    expected = compute_softmax(x.astype(float) / case.expand_dims(temperature), case.axis)
    np.testing.assert_allclose(y, expected, rtol=3e-5, atol=1e-36)


class OnlineSoftmax(Reduction):
    """The running maximum, and the sum of the exponentials of the terms minus that maximum."""

    initial, result_count = (-1e30, 0.0), 2

    def accumulate(self, state, term):
        return self.merge(state, (term, 1.0))

    def merge(self, a, b):
        row_max = maximum(a[0], b[0])
        return row_max, exp(a[0] - row_max) * a[1] + exp(b[0] - row_max) * b[1]


def test_a_reduction_that_does_not_merge_by_addition(case):
    def online_kernel(rows, x, result):
        row_max, total = rows.reduce(OnlineSoftmax(x))
        rows.write(result, row_max + log(total, total * 0))

    x = make_random_logits(case.shape, stddev=1) - np.float32(50)
    result = np.empty(case.shape[1 - case.axis], np.float32)
    actual = case.run_definition(online_kernel, x=x, result=result)
    np.testing.assert_allclose(actual, np.logaddexp.reduce(x.astype(float), case.axis), rtol=1e-6)


@pytest.mark.parametrize("overwritten", [None, "x", "g"])
def test_reading_an_input_after_the_intermediate_is_cached(case, overwritten):
    def weighted_kernel(rows, x, g, out):
        [row_max] = rows.reduce(Max(x))
        terms = exp(x - row_max)
        rows.cache_intermediate(terms)
        total, mean = rows.reduce(KahanSum(terms), KahanSum(terms * g))
        rows.write(out, terms / total * ((x - row_max) - mean / total))

    arrays = {
        "x": make_random_logits(case.shape, stddev=1),
        "g": abs(make_random_logits(case.shape, seed=1)),
    }
    x, g = (array.astype(float) for array in arrays.values())
    y = compute_softmax(x, case.axis)
    expected = y * (x - case.expand_dims(x.max(case.axis) + (y * g).sum(case.axis)))
    out = arrays.get(overwritten, allocate_aligned_like(arrays["x"]))
    actual = case.run_definition(weighted_kernel, **arrays, out=out)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_reading_an_input_in_the_caching_pass_and_writing_before_a_pass(case):
    def rescaling_kernel(rows, x, g, out):
        terms = exp(x)
        rows.cache_intermediate(terms)
        total, mass = rows.reduce(KahanSum(terms), KahanSum(g))
        rows.write(out, terms * (mass / total))
        rows.reduce(Max(terms))

    x, g = make_random_logits(case.shape, stddev=1), abs(make_random_logits(case.shape, seed=1))
    expected = compute_softmax(x.astype(float), case.axis) * case.expand_dims(
        g.sum(case.axis, float)
    )
    actual = case.run_definition(rescaling_kernel, x=x, g=g, out=g)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_unlikely_selects_conditional_passes_labels_and_per_row_terms(case):
    def mixed_kernel(rows, x, labels, result):
        is_odd = labels & 1 == 1
        z = select_unlikely(is_odd, x + 1, x)
        [gathered] = rows.reduce(Gather(z * 2, labels))
        others, repeated = rows.reduce(
            KahanSum(select(IsLabelIndex(labels), 0.0, z)), KahanSum(gathered), only_if=labels != 2
        )
        rows.write(result, gathered + others + repeated)

    x = np.random.default_rng(0).integers(3, size=case.shape).astype(np.float32)  # sums are exact
    labels = make_labels(x, case.axis) % 5
    z = x + case.expand_dims(labels % 2)
    at_label = np.take_along_axis(z, case.expand_dims(labels), case.axis).squeeze(case.axis)
    sums = z.sum(case.axis) - at_label + 2 * at_label * case.shape[case.axis]
    result = np.empty(labels.shape, np.float32)
    actual = case.run_definition(mixed_kernel, x=x, labels=labels, result=result)
    np.testing.assert_array_equal(actual, 2 * at_label + np.where(labels != 2, sums, 0))


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        (lambda rows, x, result: rows.write(result, x), "must not vary within a row"),
        (lambda rows, x, result: rows.write(x, x), "only an output"),
        (lambda rows, x, result: None, "written exactly once"),
        (lambda rows, x, result: rows.write(result, result + 1), "cannot be read"),
        (lambda rows, x, result: rows.reduce(KahanSum(x), only_if=x > 0), "only_if"),
        (lambda rows, x, result: select_unlikely(x > 0, x, x), "condition of select_unlikely"),
        (lambda rows, x, result: [rows.cache_intermediate(x + i) for i in (1, 2)], "one value"),
        (lambda rows, x, result: x if x > 0 else -x, "use select"),
    ],
)
def test_an_unsupported_definition_is_rejected(monkeypatch, definition, message):
    case = ScheduleCase("outer", monkeypatch)
    result = np.empty(case.shape[1], np.float32)
    with pytest.raises((KernelDefinitionError, TypeError), match=message):
        case.run_definition(definition, x=make_random_logits(case.shape), result=result)


OPS_WITHOUT_SINGLE_DEFINITION = ("jacobian", "sample", "sampling_mask", "top_log_probs")


def generate_arguments(op_name, x, axis):
    """Yield the required arguments, and each set of options that takes another code path."""
    y, n = impls.backend("numpy").softmax(x, axis), x.shape[axis]
    labels, weight = make_labels(x, axis).astype(np.int32), np.linspace(1, 2, n, dtype=np.float32)
    values = {"x": x, "y": y, "log_y": np.log(y), "g": x[::-1, ::-1].copy(), "target": labels}
    values |= {"axis": axis, "temperature": 0.7, "where": x > -2, "b": y, "return_sign": True}
    values |= {"other": values["g"], "return_logsumexp": True}
    values |= {"weight": weight, "ignore_index": 1, "reduction": "none"}
    names = [parameter.name for parameter in OP_SCHEMAS[op_name].parameters]
    with_options = {name: values[name] for name in names if name in values}
    required = {name: values[name] for name in names[: names.index("axis") + 1]}
    yield required
    if with_options.keys() != required.keys():
        yield with_options
    if op_name in ("softmax", "entropy"):
        yield required | {"temperature": 1 + y.max(axis, keepdims=True)}
    if op_name == "log_probs":
        yield with_options | {"softcap": 3.0, "return_entropy": True}
    if op_name == "cross_entropy_and_grad":
        yield with_options | {"softcap": 3.0, "z_loss": 0.01}
    if "label_smoothing" in names:
        yield with_options | {"label_smoothing": 0.1}
        yield required | {"target": y, "weight": weight}


@pytest.mark.parametrize(
    "op_name", [op for op in FUNCTIONS if op not in OPS_WITHOUT_SINGLE_DEFINITION]
)
def test_every_op_on_every_schedule(case, op_name):
    for arguments in generate_arguments(
        op_name, make_random_logits(case.shape, stddev=2), case.axis
    ):
        call = KernelCall(op_name, **arguments)
        outputs = [*map(allocate_aligned_like, call.outputs)]
        case.run(call.spec, *call.inputs, *outputs)
        results = unpack_results(getattr(impls.backend("numpy"), op_name)(**arguments))
        for actual, expected in zip(outputs, results, strict=True):
            # An element of a gradient may be a difference of terms as large as its row's largest.
            is_gradient = actual.shape == case.shape and op_name.endswith(("_vjp", "_grad"))
            scale = abs(expected).max(case.axis, keepdims=True) if is_gradient else abs(expected)
            tolerance = 2e-5 * scale + 1e-6 * (op_name == "logsumexp")
            with np.errstate(invalid="ignore"):
                assert ((actual == expected) | (abs(actual - expected) <= tolerance)).all()


@pytest.mark.parametrize(
    "op_name", ["log_probs_vjp", "kl_divergence_vjp", "kl_divergence_other_vjp"]
)
def test_backward_kernels_in_place_on_every_schedule(case, op_name):
    x, other = (make_random_logits(case.shape, stddev=4, seed=seed) for seed in range(2))
    g, schema = x.max(case.axis) / 4, OP_SCHEMAS[op_name]
    values = {"x": x, "other": other, "target": make_labels(x, case.axis), "axis": case.axis}
    values |= {"grad_log_probs": g, "grad_entropy": 1 - g, "grad_result": g, "temperature": 0.7}
    expected = call_op("numpy", op_name, [*map(values.get, schema.positions)])
    values["out"] = values[schema.outputs[0].gradient_of]
    arguments = [*map(values.get, schema.positions)]
    actual = case.run(schema.infer_spec(arguments), *arguments)
    scale = abs(expected).max(case.axis, keepdims=True) + 0.01
    assert (abs(actual - expected) <= 2e-4 * scale).all()


def test_jacobian_pairs_on_every_schedule(case):
    y = impls.softmax(make_random_logits(case.shape, stddev=9), case.axis)
    i = y.argmax(case.axis)
    i[1::2] = make_labels(y, case.axis)[1::2]
    indices = case.expand_dims(i)
    y_i, others = np.take_along_axis(y, indices, case.axis), y.astype(float)
    np.put_along_axis(others, indices, 0, case.axis)
    expected = -y_i * others
    np.put_along_axis(expected, indices, y_i * case.expand_dims(others.sum(case.axis)), case.axis)
    operands = {"y": y, "y_i": y_i.squeeze(case.axis), "i": i, "out": allocate_aligned_like(y)}
    actual = case.run_definition(definitions.jacobian_pairs, **operands)
    np.testing.assert_allclose(actual, expected, rtol=2e-6, atol=1e-37)
