"""The linear ops under JAX's transformations, sharding and export."""

from functools import partial

import jax
import numpy as np
import pytest
import torch

import impls
from impls.kinds.jax import custom_call
from impls.testing import linear
from tests.linear_loss import ARRAYS, TARGET, W, X, compute_fused_loss, compute_unfused_loss
from tests.ops.heads import HEADS, make_head_inputs, make_head_tensors

KERNEL_CALL_TEXT = f'custom_call_target="{custom_call.TARGET}"'
LOGIT_BYTES = 4 * 2**15 * 2**14


def measure_gradient_temporaries(compute_loss, row_count=2**15):
    """Return their size in bytes. At the default `row_count`, the logits have `LOGIT_BYTES`."""
    specs = [((row_count, 8), "float32"), ((2**14, 8), "float32"), ((row_count,), "int32")]
    lowered = jax.jit(jax.grad(compute_loss, (0, 1))).lower(
        *(jax.ShapeDtypeStruct(*spec) for spec in specs)
    )
    return lowered.compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("argnums", [(0, 1, 2), (1, 3)], ids=["layer", "class weights"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_jax_transformations_over_several_blocks(reduction, argnums, monkeypatch):
    monkeypatch.setattr("impls.ops.linear_blocks.get_block_rows", lambda *_, **__: 3)

    def compute_derivatives(loss):
        def compute_objective(*arrays):
            return (loss(*arrays, reduction) ** 2).sum()

        def apply_transformations(x, *others):
            differentiate = jax.grad(lambda x: compute_objective(x, *others))
            batch_gradients = jax.vmap(differentiate)(jax.numpy.stack([x, 2 * x]))
            gradients = jax.grad(compute_objective, argnums)(x, *others)
            forward_gradients = jax.jacfwd(compute_objective, argnums)(x, *others)
            hessian = jax.hessian(compute_objective, 2)(x, *others)
            return batch_gradients, *gradients, *forward_gradients, hessian

        return jax.jit(apply_transformations)(*ARRAYS)

    with jax.enable_x64(True):
        for actual, expected in zip(
            compute_derivatives(compute_fused_loss),
            compute_derivatives(compute_unfused_loss),
            strict=True,
        ):
            np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-13)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the kernels are CPU-only")
@pytest.mark.parametrize("sizes", [(9001, 37, 11), (600, 70, 3001)], ids=["rows", "classes"])
@pytest.mark.parametrize(("reduction", "kernel_count"), [("sum", 1), ("none", 2)])
def test_jit_calls_the_kernel_and_is_bitwise_equal_to_numpy(reduction, kernel_count, sizes):
    @partial(jax.value_and_grad, argnums=(0, 1))
    def differentiate_loss(*arrays):
        return impls.linear_cross_entropy(*arrays, reduction=reduction).sum()

    arrays = linear.make_inputs(*sizes, np.float32)
    program = jax.jit(differentiate_loss).lower(*arrays).compile()
    text = program.as_text()
    assert text.count(KERNEL_CALL_TEXT) == kernel_count and " dot(" not in text
    expected = impls.linear_cross_entropy_and_grad(*arrays, reduction="sum")[1]
    assert [np.asarray(array).tobytes() for array in program(*arrays)[1]] == [
        array.tobytes() for array in expected[:2]
    ]


def test_sharded_and_exported_programs_have_no_kernel_call():
    x, w, target = linear.make_inputs(8, 3, 4, np.float32)
    differentiate_loss = jax.jit(jax.grad(impls.linear_cross_entropy, 1))
    expected = linear.compute_reference(x, w, target)
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.sharding.PartitionSpec("rows")))
    for function, rows in (
        (differentiate_loss, sharded),
        (jax.export.export(differentiate_loss)(x, w, target).call, x),
    ):
        assert KERNEL_CALL_TEXT not in jax.jit(function).lower(rows, w, target).compile().as_text()
        np.testing.assert_allclose(function(rows, w, target), expected[1][1], atol=1e-6)


def test_an_exported_program_may_have_symbolic_sizes():
    arrays = x, w, target = linear.make_inputs(8, 3, 4, np.float32)
    specs = jax.export.symbolic_args_specs((x, w, np.int32(target)), ("n, d", "k, d", "n"))
    exported = jax.export.export(jax.jit(jax.grad(impls.linear_cross_entropy, 1)))(*specs)
    np.testing.assert_allclose(
        exported.call(*arrays), linear.compute_reference(*arrays)[1][1], atol=1e-6
    )


@pytest.mark.parametrize("functions", [impls, impls.backend("jax")], ids=["auto", "jax"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_logits_are_never_materialized(reduction, functions):
    def compute_loss(x, w, target):
        return functions.linear_cross_entropy(x, w, target, reduction=reduction).sum()

    assert measure_gradient_temporaries(compute_loss) < LOGIT_BYTES / 8


@pytest.mark.parametrize("name", HEADS)
def test_a_head_never_materializes_the_logits(name):
    def compute_loss(x, w, target):
        return HEADS[name].call(x, w, None, 2 * x, w, None, target).sum()

    assert measure_gradient_temporaries(compute_loss) < LOGIT_BYTES / 8


def test_the_jax_backends_temporaries_do_not_grow_with_the_logits():
    """XLA stores several arrays for a block, which together exceed an eighth of `LOGIT_BYTES`."""

    def compute_loss(x, w, target):
        return impls.backend("jax").linear_log_probs(x, w, target, return_entropy=True)[1].sum()

    small, large = (measure_gradient_temporaries(compute_loss, n) for n in (2**15, 2**16))
    assert large - small < LOGIT_BYTES / 100


def test_a_traced_label_out_of_range_gives_nan():
    assert np.isnan(jax.jit(impls.linear_cross_entropy)(X, W, TARGET + 4))


def apply_grad(transforms, objective, *arrays):
    return transforms.grad(objective, tuple(range(len(arrays))))(*arrays)


def apply_vmap_of_hessian_product(transforms, objective, x, *others):
    differentiate = transforms.grad(lambda x: objective(x, *others))
    return transforms.vmap(lambda x: transforms.jvp(differentiate, (x,), (x,)))(x[None])


@pytest.mark.parametrize(
    ("functions", "transform"),
    [
        (impls, apply_grad),
        (impls.backend("jax"), apply_grad),
        (impls, apply_vmap_of_hessian_product),
    ],
    ids=["grad-auto", "grad-jax", "hessian-auto"],
)
@pytest.mark.parametrize("name", ["loss", "log_probs", "mean divergence"])
def test_head_derivatives_match_pytorch(name, functions, transform, monkeypatch):
    if transform is apply_grad:  # second derivatives of a scan are slow to compile
        monkeypatch.setattr("impls.ops.linear_blocks.get_block_rows", lambda *_, **__: 3)
    (arrays, target), head = make_head_inputs(), HEADS[name]
    expected = transform(
        torch.func,
        lambda *tensors: (head.reference(*tensors, torch.tensor(target)) ** 2).sum(),
        *make_head_tensors(arrays, ()),
    )

    def compute_objective(*arrays):
        return (head.call(*arrays, target, functions) ** 2).sum()

    with jax.enable_x64(True):
        actual = jax.jit(partial(transform, jax, compute_objective))(*arrays)
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-10, atol=1e-12), actual, expected)
