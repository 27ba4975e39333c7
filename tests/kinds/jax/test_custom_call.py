"""On the CPU, JAX arrays run the numba kernels as custom calls in the XLA program."""

import concurrent.futures
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_array_equal

import impls
from impls.kinds.jax.custom_call import TARGET
from impls.testing.logits import LARGE_LAYOUTS
from tests.support import assert_close, assert_softmax, make_labels, make_random_logits, run_python

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the kernels are CPU-only")

X = make_random_logits((70, 300))
LABELS = make_labels(X)


def count_kernel_calls(function, *arguments):
    """Return the number of kernel calls in the compiled program, which must have no callback."""
    text = jax.jit(function).lower(*arguments).compile().as_text()
    assert "callback" not in text
    return text.count(f'custom_call_target="{TARGET}"')


@pytest.mark.parametrize(
    ("function", "expected_count"),
    [
        (impls.softmax, 1),
        (jax.vmap(impls.logsumexp), 1),
        (lambda x: impls.log_softmax(x, temperature=x[0, 0] ** 2), 1),
        (jax.grad(lambda x: (impls.softmax(x) * x).sum()), 2),
        (jax.value_and_grad(lambda x: impls.cross_entropy(x, LABELS)), 1),
        (lambda x: impls.segment_logsumexp(x, LABELS, 300), 1),
        (lambda x: impls.segment_log_softmax(x, LABELS, temperature=x[0, 0] ** 2), 1),
        (jax.grad(lambda x: (impls.segment_softmax(x, LABELS) * x).sum()), 2),
        (impls.backend("jax").softmax, 0),
    ],
)
def test_kernels_run_on_one_of_several_devices(function, expected_count):
    assert count_kernel_calls(function, jax.device_put(X, jax.devices()[-1])) == expected_count


def test_a_sharded_array_is_not_gathered():
    mesh = jax.make_mesh((2,), ("rows",), (AxisType.Auto,))
    sharding = NamedSharding(mesh, PartitionSpec("rows"))
    assert count_kernel_calls(impls.softmax, jax.device_put(X, sharding)) == 0
    program = jax.jit(impls.softmax, out_shardings=sharding)
    assert "all-gather" not in program.lower(X).compile().as_text()
    assert_softmax(program(X), X)
    assert_softmax(jax.pmap(impls.softmax)(X.reshape(2, 35, -1)).reshape(X.shape), X)


@pytest.mark.parametrize("layout", LARGE_LAYOUTS)
def test_results_on_xla_and_numba_threads_are_bitwise_equal(layout):
    shape, axis = LARGE_LAYOUTS[layout]
    x = make_random_logits(shape)
    assert_array_equal(impls.softmax(jnp.asarray(x), axis), impls.softmax(x, axis))


def test_subnormal_float16_is_not_flushed_to_zero():
    x = np.tile(np.float16([0, -12, 6e-8]), (50000, 1))
    assert_array_equal(impls.softmax(jnp.asarray(x)), impls.softmax(x))
    assert_array_equal(impls.logsumexp(jnp.asarray(x[:, 2:])), x[:, 2])


def test_scan_checkpoint_and_cond():
    def compute_loss(functions, x):
        @jax.checkpoint
        def scan_step(carry, temperature):
            softmax = partial(functions.softmax, temperature=temperature)
            y = jax.lax.cond(temperature > 1, softmax, functions.log_softmax, carry)
            return carry + y, functions.cross_entropy(carry, LABELS)

        return jax.lax.scan(scan_step, x, jnp.array([0.5, 2.0, 3.0]))[1].sum()

    actual = jax.value_and_grad(partial(compute_loss, impls))(X)
    expected = jax.value_and_grad(partial(compute_loss, impls.backend("jax")))(X)
    assert_close(actual[0], expected[0])
    np.testing.assert_allclose(actual[1], expected[1], rtol=1e-4, atol=1e-7)


def test_a_live_input_is_not_overwritten():
    x = jnp.asarray(make_random_logits((3000, 3000)))
    doubled, y = jax.jit(lambda x: (2 * x, impls.softmax(2 * x)))(x)
    assert_array_equal(doubled, 2 * x)
    assert_array_equal(y, impls.softmax(np.asarray(doubled)))


def test_calls_from_several_threads():
    arrays = [make_random_logits((300, 900 + i % 2), seed=i) for i in range(24)]
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        results = list(pool.map(jax.jit(impls.softmax), arrays))
    for x, y in zip(arrays, results, strict=True):
        assert_array_equal(y, impls.softmax(x))


def test_an_exported_program_has_no_kernel_call():
    exported = jax.export.export(jax.jit(jax.grad(impls.cross_entropy)))(X, LABELS)
    assert TARGET not in exported.mlir_module()
    assert_close(exported.call(X, LABELS), impls.cross_entropy_and_grad(X, LABELS)[1], 1e-4)


def test_the_persistent_cache_is_hit_in_another_process(tmp_path):
    program = """
        import jax, numpy as np, impls
        events = []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        step = jax.jit(jax.value_and_grad(impls.cross_entropy))
        loss, _ = step(np.zeros((300, 1000), np.float32), np.zeros(300, np.int32))
        print(f"{loss:.4f}", "/jax/compilation_cache/cache_hits" in events)
    """
    assert run_python(program, JAX_COMPILATION_CACHE_DIR=tmp_path) == "6.9078 False\n"
    assert run_python(program, JAX_COMPILATION_CACHE_DIR=tmp_path) == "6.9078 True\n"
