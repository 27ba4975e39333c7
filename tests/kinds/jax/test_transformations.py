"""On JAX arrays, every function composes with JAX's transformations and keeps the contract."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jax.test_util import check_grads
from numpy import inf, nan

import impls
from tests.differentiable import EDGE_CASE_GRADIENTS, LABELS, make_differentiable_calls
from tests.support import (
    assert_close,
    assert_softmax,
    assert_within_eps,
    make_random_logits,
    run_python,
)

CALLS = make_differentiable_calls(lambda array, like: array)

for_auto_and_jax_backends = pytest.mark.parametrize(
    "functions", [impls, impls.backend("jax")], ids=["auto", "jax"]
)


@pytest.fixture(autouse=True)
def strict_promotion():
    """A test that passes with strict dtype and rank promotion passes with the defaults too."""
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.mark.parametrize("name", CALLS)
def test_jit_and_vmap_match_numpy_results(name, x64):
    batch = make_random_logits((2, 3, 4), np.float64)
    expected = np.stack([CALLS[name](x) for x in batch])
    assert_close(jax.jit(jax.vmap(CALLS[name]))(jnp.asarray(batch)), expected, 1e-10)


@pytest.mark.parametrize("name", CALLS)
def test_first_and_second_derivatives_match_finite_differences(name, x64):
    x = jnp.asarray(make_random_logits((3, 4), np.float64, 1))
    check_grads(jax.jit(CALLS[name]), (x,), order=2, eps=1e-5)


def test_the_hessian_of_logsumexp_is_the_jacobian():
    for row in ([0.3, 2.9, 4.0], [0, -40], [0, 1, -inf], [-inf, -inf]):
        x = jnp.array(row, jnp.float32)
        assert_close(jax.hessian(impls.logsumexp)(x), impls.jacobian(np.asarray(x)))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(("function", "x", "expected"), EDGE_CASE_GRADIENTS)
def test_gradients_keep_the_contract(transform, function, x, expected):
    assert_close(transform(jax.grad(function))(jnp.array(x, jnp.float32)), expected)


def test_forward_mode_keeps_a_class_whose_probability_underflows():
    assert_close(jax.jacfwd(impls.log_softmax)(jnp.array([0.0, -200.0])), [[0, 0], [-1, 1]])


def test_a_traced_temperature_does_not_overflow():
    softmax = jax.jit(lambda x, t: impls.softmax(jnp.array(x), temperature=t))
    assert_close(softmax([1e10, 0.0], 0.7), [1, 0])
    assert_close(softmax([10.0, 20.0], 1e-38), [0, 1])
    assert_close(jax.jit(partial(impls.softmax, temperature=0.7))(jnp.array([1e10, 0])), [1, 0])
    for invalid in (0.0, -1.0, inf, nan):
        assert_close(softmax([1.0, 2.0], invalid), [nan, nan])


def test_a_masked_element_leaves_the_temperature_gradient_finite():
    def compute_first_probability(temperature, x):
        return impls.softmax(jnp.array(x), temperature=temperature)[0]

    assert_close(
        jax.grad(compute_first_probability)(2.0, [0.0, 1.0, -inf]),
        jax.grad(compute_first_probability)(2.0, [0.0, 1.0]),
    )


def test_a_traced_label_out_of_range_gives_nan():
    losses = jax.jit(partial(impls.cross_entropy, reduction="none"))
    assert_close(losses(jnp.zeros((3, 2)), jnp.array([-1, 1, 2])), [nan, np.log(2), nan])


def test_results_stay_on_the_device_of_the_input():
    device = jax.devices()[-1]
    x = jax.device_put(make_random_logits((3, 4)), device)
    results = [impls.softmax(x), impls.logsumexp(x), *impls.cross_entropy_and_grad(x, LABELS)]
    assert [result.devices() for result in results] == [{device}] * 4


def test_integers_become_the_default_float_before_any_arithmetic():
    y = impls.softmax(jnp.array([-100, 100], jnp.int8))
    assert y.dtype == jnp.float32
    assert_close(y, [0, 1])


def test_float64_input_does_not_change_the_global_x64_flag():
    assert impls.backend("jax").softmax(np.zeros(2)).dtype == np.float64
    assert not jax.config.jax_enable_x64


LARGE_X = np.array([1.0, 2, 3]) + 1e9  # equal when rounded to float32
LARGE_Y = [0.0900305732, 0.2447284711, 0.6652409558]


@for_auto_and_jax_backends
def test_numpy_float64_logits_keep_their_dtype_with_jax_operands(functions):
    results = [
        (functions.softmax(LARGE_X, where=jnp.array([True] * 3)), LARGE_Y),
        (functions.softmax(LARGE_X, temperature=jnp.array(1.0)), LARGE_Y),
        (functions.cross_entropy(LARGE_X, jnp.array(2)), -np.log(LARGE_Y[2])),
        (functions.logsumexp(LARGE_X, b=jnp.ones(3)) - LARGE_X[2], -np.log(LARGE_Y[2])),
    ]
    for actual, expected in results:
        assert actual.dtype == np.float64
        assert_close(actual, expected, 1e-6)


def test_numpy_float64_is_rounded_only_in_the_result_with_traced_operands():
    assert_close(
        jax.jit(lambda mask: impls.softmax(LARGE_X, where=mask))(jnp.array([True] * 3)), LARGE_Y
    )
    assert_close(jax.vmap(partial(impls.cross_entropy, LARGE_X))(jnp.arange(3)), -np.log(LARGE_Y))
    assert_close(impls.logsumexp(jnp.zeros(1), b=np.array([1e-60])), np.log(1e-60))

    def compute_first_probability(x, temperature):
        return impls.softmax(x, temperature=temperature)[0]

    actual = partial(compute_first_probability, LARGE_X)
    expected = partial(compute_first_probability, jnp.array([1.0, 2, 3]))
    for transform in (jax.grad, jax.jacfwd, jax.hessian, lambda f: jax.grad(jax.grad(jax.jit(f)))):
        assert_close(transform(actual)(0.8), transform(expected)(0.8), 1e-4)


@pytest.mark.parametrize("name", CALLS)
def test_finite_input_creates_no_intermediate_nan(name):
    x = jnp.asarray(make_random_logits((3, 4), stddev=1))
    expected = CALLS[name](x)
    with jax.debug_nans(True), jax.disable_jit():
        assert_close(CALLS[name](x), expected, 1e-3)
        assert jnp.isfinite(jax.grad(lambda x: CALLS[name](x).sum())(x)).all()


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.float32])
def test_the_jacobian_has_no_large_temporary(dtype):
    x = jax.ShapeDtypeStruct((3, 1000), dtype)
    memory = jax.jit(partial(impls.jacobian, temperature=0.7)).lower(x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.output_size_in_bytes / 20


def test_the_jacobian_memory_check_counts_the_copy_to_numpy(monkeypatch):
    x = np.zeros(5000, np.float32)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=150e6))
    assert impls.jacobian(x).nbytes == 100e6
    with pytest.raises(MemoryError):
        impls.backend("jax").jacobian(x)


def test_numpy_arrays_that_jax_has_cached_as_32_bit_keep_64_bits():
    x, labels = np.array([[1e8, 1e8 + 1]]), np.array([1])
    closure = jax.jit(lambda z: z + x + labels)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        closure(0.0)
    assert_close(impls.backend("jax").cross_entropy(x, labels), 0.3132617)


def test_a_repeated_call_is_still_validated_and_applies_its_options():
    x, labels = jnp.array([[0.0, 1.0]]), jnp.array([1])
    for _ in range(2):
        assert_close(impls.softmax(x), [[0.268941, 0.731059]])
        assert_close(impls.softmax(x, temperature=0.5), [[0.119203, 0.880797]])
        assert_close(impls.softmax(x, 0), [[1, 1]])
        assert_close(impls.softmax(x, where=x > 0), [[0, 1]])
        assert_close(impls.logsumexp(x[0]), 1.3132617)
        assert_close(impls.cross_entropy(x, labels), 0.3132617)
        assert_close(impls.cross_entropy_and_grad(x, labels)[1], [[0.268941, -0.268941]])
        assert_close(jax.jit(impls.cross_entropy)(x, labels + 1), nan)
        for invalid_label in (-1, 2):
            with pytest.raises(ValueError, match=f"label {invalid_label}"):
                impls.cross_entropy(x, jnp.array([invalid_label]))
        with pytest.raises(TypeError, match="where"):
            impls.softmax(x, where=x)
        assert isinstance(impls.backend("numpy").softmax(x), np.ndarray)


def test_the_hessian_is_accurate_for_a_probability_near_one():
    x = jnp.array([0.0, -40.0])
    assert_close(jax.hessian(impls.cross_entropy)(x, 0), impls.jacobian(np.asarray(x)))


ROW_FUNCTIONS = {
    "softmax": lambda x, labels: impls.softmax(x),
    "log_softmax": lambda x, labels: impls.log_softmax(x),
    "logsumexp": lambda x, labels: impls.logsumexp(x),
    # With a dense `g`, `g - sum(y * g)` cancels in some elements, whatever the implementation.
    "softmax_vjp": lambda x, labels: impls.softmax_vjp(
        impls.softmax(x), x * jax.nn.one_hot(labels, x.shape[-1])
    ),
    "loss": partial(impls.cross_entropy, reduction="none"),
    "gradient": jax.grad(partial(impls.cross_entropy, reduction="sum")),
}


@pytest.mark.parametrize("name", ROW_FUNCTIONS)
def test_export_with_symbolic_sizes(name):
    shape = jax.export.symbolic_shape("rows, classes")
    specs = jax.ShapeDtypeStruct(shape, jnp.float32), jax.ShapeDtypeStruct(shape[:1], jnp.int32)

    def apply_to_tail(x, labels):
        return ROW_FUNCTIONS[name](x[1:], labels[1:])  # the symbolic row count may then be 0

    exported = jax.export.export(jax.jit(apply_to_tail))(*specs)
    arguments = jnp.asarray(make_random_logits((3, 700))), jnp.asarray(LABELS)
    assert_close(exported.call(*arguments), apply_to_tail(*arguments), 1e-3)


@pytest.mark.parametrize("name", ROW_FUNCTIONS)
@pytest.mark.parametrize("class_count", [5, 701])
def test_inside_shard_map(name, class_count):
    mesh = jax.make_mesh((4,), ("rows",), (AxisType.Auto,), devices=jax.devices("cpu"))
    by_row = PartitionSpec("rows")
    mapped = jax.jit(
        jax.shard_map(ROW_FUNCTIONS[name], mesh=mesh, in_specs=by_row, out_specs=by_row)
    )
    arguments = jax.device_put(
        (make_random_logits((4, class_count)), jnp.arange(4)), NamedSharding(mesh, by_row)
    )
    assert_close(mapped(*arguments), ROW_FUNCTIONS[name](*arguments))


def test_fused_backward_passes_in_shard_map_and_with_symbolic_sizes():
    """The gradient changes sign within a row, so its error is relative to the largest element."""

    @jax.grad
    def differentiate(x, labels):
        results = impls.log_probs(x, labels, softcap=9, return_entropy=True)
        return (sum(results) + impls.kl_divergence(x, -x)).sum()

    mesh = jax.make_mesh((4,), ("rows",), (AxisType.Auto,), devices=jax.devices("cpu"))
    by_row, arguments = PartitionSpec("rows"), (make_random_logits((4, 701)), np.int32(range(4)))
    mapped = jax.jit(jax.shard_map(differentiate, mesh=mesh, in_specs=by_row, out_specs=by_row))
    specs = jax.export.symbolic_args_specs(arguments, ("rows, classes", "rows"))
    exported = jax.export.export(jax.jit(differentiate))(*specs)
    expected = np.asarray(jax.jit(differentiate)(*arguments))
    for actual in (mapped(*arguments), exported.call(*arguments)):
        assert_within_eps(actual, expected, 16, np.full(expected.shape, abs(expected).max()))


def test_out_is_rejected():
    with pytest.raises(TypeError, match="out"):
        impls.softmax(jnp.zeros(2), out=np.zeros(2, np.float32))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("spec", [("a", None), (None, "a"), ("a", "b")], ids=str)
def test_results_keep_the_input_sharding(spec, axis_type):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2, devices=jax.devices("cpu"))
    sharding = NamedSharding(mesh, PartitionSpec(*spec))
    numpy_x = make_random_logits((8, 64))
    x, labels = jax.device_put(numpy_x, sharding), np.arange(8)
    y, (loss, grad) = impls.softmax(x), impls.cross_entropy_and_grad(x, labels)
    for result in (y, grad, impls.log_softmax(x), impls.softmax_vjp(y, x)):
        assert result.sharding.is_equivalent_to(sharding, 2)
    by_row = NamedSharding(mesh, PartitionSpec(spec[0]))
    assert impls.logsumexp(x).sharding.is_equivalent_to(by_row, 1)
    assert_softmax(y, numpy_x)
    assert_close(loss, impls.cross_entropy(numpy_x, labels))


def compute_losses_and_derivatives(functions, x, labels, ignore_index):
    """Return the results of every code path that reads `labels`."""
    options = {"target": labels, "ignore_index": ignore_index, "label_smoothing": 0.1}
    w, weight = jnp.eye(2, dtype=x.dtype), np.float32([1, 2])
    loss = partial(functions.cross_entropy, **options)
    linear_loss = partial(functions.linear_cross_entropy, w=w, weight=weight, **options)
    return [
        functions.cross_entropy(x, labels, ignore_index=ignore_index),
        functions.cross_entropy_and_grad(x, **options),
        functions.linear_cross_entropy_and_grad(x, w, **options),
        jax.vmap(loss)(x[None]),
        jax.hessian(loss)(x),
        jax.value_and_grad(linear_loss)(x),
        jax.jacfwd(partial(linear_loss, reduction="none"))(x),
    ]


def assert_ignore_index_is_exact(functions, dtype, ignore_index, convert, is_traced=False):
    """Compare with int32 labels whose second row is marked with -100."""
    x = jnp.array([[5, 0], [0, 5]], jnp.float32)

    def compute_results(labels, ignore_index):
        function = partial(compute_losses_and_derivatives, functions, ignore_index=ignore_index)
        results = jax.jit(function)(x, labels) if is_traced else function(x, labels)
        return jax.tree.leaves(results)

    actual = compute_results(convert(np.array([0, ignore_index], dtype)), ignore_index)
    assert_close(actual[0], 0.00671535)
    for pair in zip(actual, compute_results(np.int32([0, -100]), -100), strict=True):
        assert_close(*pair)


@for_auto_and_jax_backends
@pytest.mark.parametrize(
    ("dtype", "ignore_index"),
    [
        (np.int64, -(2**63)),
        (np.int64, 2**63 - 1),
        (np.int64, 2**32 + 1),
        (np.uint64, 2**64 - 1),
        (np.uint64, 2**32),
        (np.int64, -(2**31)),
        (np.uint32, 2**32 - 1),
    ],
)
def test_an_extreme_ignore_index_with_x64_off(functions, dtype, ignore_index):
    assert_ignore_index_is_exact(functions, dtype, ignore_index, np.asarray)


@for_auto_and_jax_backends
def test_int64_jax_labels_with_x64_off(functions):
    convert = jax.enable_x64(True)(jnp.asarray)
    assert_ignore_index_is_exact(functions, np.int64, -(2**63), convert)


@for_auto_and_jax_backends
@pytest.mark.parametrize(("dtype", "ignore_index"), [(np.int64, -(2**63)), (np.uint64, 2**64 - 1)])
def test_an_extreme_ignore_index_with_traced_64_bit_labels(functions, dtype, ignore_index, x64):
    assert_ignore_index_is_exact(functions, dtype, ignore_index, np.asarray, is_traced=True)


@for_auto_and_jax_backends
def test_an_ignore_index_that_no_label_can_equal_does_not_wrap(functions):
    x, labels = jnp.array([[5.0, 0], [0, 5]]), jnp.array([0, 0])
    assert_close(functions.cross_entropy(x, labels, ignore_index=2**32), 2.506715)
    assert_close(
        functions.linear_cross_entropy(x, jnp.eye(2), labels, ignore_index=2**32), 2.506715
    )


@for_auto_and_jax_backends
@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_an_out_of_range_label_does_not_wrap_into_range(functions, dtype):
    x, labels = jnp.zeros((2, 2)), np.array([0, 2**32 + 1], dtype)
    for loss in (functions.cross_entropy, partial(functions.linear_cross_entropy, w=jnp.eye(2))):
        for ignore_index in (None, 2**40):
            with pytest.raises(ValueError, match=f"label {2**32 + 1}"):
                jax.jit(jax.grad(partial(loss, target=labels, ignore_index=ignore_index)))(x)
        with jax.enable_x64(True):
            assert np.isnan(jax.jit(loss)(x, target=labels))


@for_auto_and_jax_backends
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_jax_grad_of_an_ignored_row_is_zero_for_infinite_weights(functions, reduction):
    def compute_loss(x):
        options = {"ignore_index": -100, "reduction": reduction}
        return functions.linear_cross_entropy(x, w, np.array([0, -100]), **options).sum()

    w = jnp.array([[1, inf], [0, 1]])
    assert_close(jax.grad(compute_loss)(jnp.ones((2, 2)))[1], [0, 0])


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the kernels are CPU-only")
@pytest.mark.parametrize(
    ("removal", "is_required"),
    [
        ("del batching.primitive_batchers, jax.core.eval_context", False),
        ("del batching.fancy_primitive_batchers", True),
        ("del ad.is_undefined_primal", True),
        ("sys.modules['jax.extend.core'] = None", True),
    ],
)
def test_a_missing_jax_interface_falls_back_with_one_warning(removal, is_required):
    program = f"""
        import sys, warnings, jax, numpy as np
        from jax.interpreters import ad, batching
        {removal}
        import impls

        def compute_loss(x):
            linear_loss = impls.linear_cross_entropy(x, np.eye(2, dtype="f4"), 0)
            return impls.cross_entropy(x, 0) + linear_loss

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            x = np.float32([[0, 1]])
            step = jax.jit(jax.vmap(jax.grad(compute_loss))).lower(x).compile()
            y = jax.jit(lambda: impls.backend("jax").softmax(x))()
        print(f"{{step(x)[0, 1]:.4f}} {{y[0, 1]:.4f}}", "impls_kernel" in step.as_text())
        print(*["slower" in str(warning.message) for warning in caught])
    """
    expected = "False\nTrue\n" if is_required else "True\n\n"
    assert run_python(program) == f"1.4621 0.7311 {expected}"
