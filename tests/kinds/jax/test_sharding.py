"""Every function and its gradient on sharded JAX arrays, against the results on one device."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import impls
from impls.ops import OP_SCHEMAS
from tests.support import assert_softmax, make_random_logits

ROW_COUNT, FEATURE_COUNT, IGNORE_INDEX = 8, 4, -100
AXIS_TYPES = {"auto": AxisType.Auto, "explicit": AxisType.Explicit}
MESH_AXES = {"rows": ("a", None), "classes": (None, "a")}
"""The mesh axis of the rows and that of the classes."""

on_each_mesh = pytest.mark.parametrize("axis_type", AXIS_TYPES.values(), ids=AXIS_TYPES)
for_each_sharding = pytest.mark.parametrize("mesh_axes", MESH_AXES.values(), ids=MESH_AXES)


def make_mesh(*axis_types):
    shape = (4,) if len(axis_types) == 1 else (2, 2)
    return jax.make_mesh(shape, ("a", "b")[: len(shape)], axis_types, devices=jax.devices("cpu"))


def make_inputs(class_count):
    """Return the differentiable inputs and the others."""
    rng = np.random.default_rng(0)
    labels = rng.integers(class_count, size=ROW_COUNT, dtype=np.int32)
    labels[1] = IGNORE_INDEX
    differentiable = {
        "x": make_random_logits((ROW_COUNT, class_count), stddev=1),
        "other": make_random_logits((ROW_COUNT, class_count), stddev=1, seed=1),
        "features": make_random_logits((ROW_COUNT, FEATURE_COUNT), stddev=1, seed=2),
        "w": make_random_logits((class_count, FEATURE_COUNT), stddev=1, seed=3),
        "bias": make_random_logits((class_count,), stddev=1, seed=4),
        "weight": rng.uniform(0.5, 2, class_count).astype(np.float32),
    }
    return differentiable, {"labels": labels, "where": rng.random((ROW_COUNT, class_count)) < 0.9}


def make_shardings(mesh, row_axis, class_axis):
    """Return a sharding for each array of `make_inputs`."""
    per_element = PartitionSpec(row_axis, class_axis)
    differentiable = {
        "x": per_element,
        "other": per_element,
        "features": PartitionSpec(row_axis),
        "w": PartitionSpec(class_axis),
        "bias": PartitionSpec(class_axis),
        "weight": PartitionSpec(class_axis),
    }
    specs = differentiable, {"labels": PartitionSpec(row_axis), "where": per_element}
    return jax.tree.map(partial(NamedSharding, mesh), specs)


def call_every_function(functions, x, other, features, w, bias, weight, labels, where):
    """Return each function's results by name. Text after a comma names a variant."""
    y, log_y = functions.softmax(x), functions.log_softmax(x, where=where, temperature=2.0)
    hard = {"target": labels, "ignore_index": IGNORE_INDEX}
    return {
        "softmax": y,
        "log_softmax": jnp.where(where, log_y, 0),
        "naive_softmax": functions.naive_softmax(x),
        "logsumexp": functions.logsumexp(x),
        "logsumexp, b": functions.logsumexp(x, b=other**2, keepdims=True),
        "softmax_vjp": functions.softmax_vjp(y, other),
        "log_softmax_vjp": functions.log_softmax_vjp(log_y, other),
        "cross_entropy": functions.cross_entropy(x, **hard, reduction="none"),
        "cross_entropy, probabilities": functions.cross_entropy(other, y),
        "cross_entropy_and_grad": functions.cross_entropy_and_grad(
            x, **hard, weight=weight, label_smoothing=0.1
        ),
        "cross_entropy, softcap": functions.cross_entropy(x, **hard, softcap=2, z_loss=0.1),
        "log_probs": functions.log_probs(x, **hard, softcap=2, return_entropy=True),
        "entropy": functions.entropy(x),
        "kl_divergence": functions.kl_divergence(x, other),
        "segment_softmax": functions.segment_softmax(x, labels % 3),
        "segment_log_softmax": functions.segment_log_softmax(x, labels % 3, 3),
        "segment_logsumexp": functions.segment_logsumexp(x, np.arange(ROW_COUNT) % 3),
        "top_log_probs": functions.top_log_probs(x, 3),
        "sample": functions.sample(x, jax.random.key(0), top_k=6, top_p=0.9, min_p=0.01),
        "sample, log-probabilities": functions.sample(
            x, jax.random.key(0), top_k=6, num_samples=2, return_log_prob=True
        ),
        "sampling_mask": functions.sampling_mask(x, top_k=6, top_p=0.9, min_p=0.01),
        "linear_log_probs": functions.linear_log_probs(
            features, w, **hard, bias=bias, return_entropy=True
        ),
        "linear_kl_divergence": functions.linear_kl_divergence(
            features, w, features**2, w, other_bias=bias, softcap=2
        ),
        "linear_cross_entropy": functions.linear_cross_entropy(
            features, w, **hard, bias=bias, weight=weight
        ),
        "linear_cross_entropy, none": functions.linear_cross_entropy(
            features, w, **hard, reduction="none"
        ),
        "linear_cross_entropy_and_grad": functions.linear_cross_entropy_and_grad(
            features, w, **hard, bias=bias
        ),
    } | ({"jacobian": functions.jacobian(x)} if x.shape[-1] <= 100 else {})


def compute_results_and_gradients(functions, differentiable, others):
    """One program for all functions, because compilation dominates these tests' time."""

    def compute_objective(differentiable):
        results = call_every_function(functions, **differentiable, **others)
        floats = [leaf for leaf in jax.tree.leaves(results) if leaf.dtype == jnp.float32]
        return sum(jnp.sin(leaf).sum() for leaf in floats), results

    gradients, results = jax.grad(compute_objective, has_aux=True)(differentiable)
    return results, gradients


@cache
def compute_on_one_device(class_count):
    program = jax.jit(partial(compute_results_and_gradients, impls.backend("jax")))
    return program(*make_inputs(class_count))


def assert_trees_close(actual, expected):
    def assert_leaf_close(path, actual_leaf, expected_leaf):
        atol = 1e-5 * float(abs(np.asarray(expected_leaf)).max())
        np.testing.assert_allclose(
            actual_leaf, expected_leaf, 1e-5, atol, equal_nan=False, err_msg=str(path), strict=True
        )

    jax.tree.map_with_path(assert_leaf_close, actual, expected)


def assert_sharded_as(array, mesh, *mesh_axes):
    expected = NamedSharding(mesh, PartitionSpec(*mesh_axes))
    assert array.sharding.is_equivalent_to(expected, array.ndim)


def test_every_op_is_covered():
    public_names = {name for name, schema in OP_SCHEMAS.items() if not schema.is_internal}
    assert compute_on_one_device(8)[0].keys() >= public_names


@on_each_mesh
@for_each_sharding
@pytest.mark.parametrize("class_count", [8, 100, 4000])
def test_results_and_gradients_match_one_device(axis_type, mesh_axes, class_count):
    mesh = make_mesh(axis_type)
    inputs = jax.device_put(make_inputs(class_count), make_shardings(mesh, *mesh_axes))
    results, gradients = jax.jit(partial(compute_results_and_gradients, impls))(*inputs)
    assert_trees_close((results, gradients), compute_on_one_device(class_count))
    assert_sharded_as(results["softmax"], mesh, *mesh_axes)
    assert_sharded_as(results["cross_entropy_and_grad"][1], mesh, *mesh_axes)
    for result in (results["entropy"], *results["log_probs"]):
        assert_sharded_as(result, mesh, mesh_axes[0])
    if axis_type is AxisType.Explicit:  # on Auto axes, XLA chooses
        assert_sharded_as(results["sampling_mask"], mesh, *mesh_axes)
        for result in (*results["linear_log_probs"], *results["sample, log-probabilities"]):
            assert_sharded_as(result, mesh, mesh_axes[0])
        for name, gradient in gradients.items():
            assert gradient.sharding.is_equivalent_to(inputs[0][name].sharding, gradient.ndim)


def test_rows_and_classes_sharded_on_a_mixed_mesh_that_is_set_as_the_context():
    mesh = make_mesh(AxisType.Auto, AxisType.Explicit)
    inputs = jax.device_put(make_inputs(8), make_shardings(mesh, "a", "b"))
    with jax.set_mesh(mesh):
        actual = jax.jit(partial(compute_results_and_gradients, impls))(*inputs)
    assert_trees_close(actual, compute_on_one_device(8))


@pytest.mark.parametrize("class_count", [8, 4000])
def test_a_sharding_that_the_trace_cannot_see(class_count):
    shardings = make_shardings(make_mesh(AxisType.Auto), *MESH_AXES["classes"])
    program = jax.jit(partial(compute_results_and_gradients, impls), in_shardings=shardings)
    assert_trees_close(program(*make_inputs(class_count)), compute_on_one_device(class_count))


def test_an_exported_program_may_be_called_with_sharded_classes():
    x = make_random_logits((ROW_COUNT, 8))
    exported = jax.export.export(jax.jit(impls.softmax))(x)
    sharding = NamedSharding(make_mesh(AxisType.Auto), PartitionSpec(None, "a"))
    assert_softmax(exported.call(jax.device_put(x, sharding)), x)


@on_each_mesh
@for_each_sharding
def test_transformations_outside_jit_with_unsharded_numpy_operands(axis_type, mesh_axes):
    def apply_transformations(x, features, w):
        loss = partial(impls.cross_entropy, ignore_index=IGNORE_INDEX, weight=inputs["weight"])
        linear_loss = partial(impls.linear_cross_entropy, ignore_index=IGNORE_INDEX)
        gradient = jax.grad(partial(loss, target=others["labels"]))
        return (
            jax.jvp(gradient, (x,), (x,)),
            jax.vmap(partial(impls.top_log_probs, k=2))(x),
            jax.vmap(jax.grad(impls.cross_entropy), (0, None))(x, 3),
            jax.grad(linear_loss, (0, 1))(features, w, others["labels"]),
            impls.sample(x, jax.random.key(0), top_p=0.9),
        )

    inputs, others = make_inputs(8)
    mesh = make_mesh(axis_type)
    sharded = jax.device_put(inputs, make_shardings(mesh, *mesh_axes)[0])
    names = ("x", "features", "w")
    expected = apply_transformations(*[jnp.asarray(inputs[name]) for name in names])
    with jax.set_mesh(mesh):  # outside jit, jax.grad of any function needs this on Explicit axes
        actual = apply_transformations(*[sharded[name] for name in names])
    assert_trees_close(actual, expected)


@on_each_mesh
@for_each_sharding
def test_the_linear_loss_over_several_blocks(axis_type, mesh_axes, monkeypatch):
    monkeypatch.setattr("impls.ops.linear_blocks.get_block_rows", lambda *_, **__: 3)
    inputs, others = make_inputs(12)  # a shape that no other test has traced
    shardings = make_shardings(make_mesh(axis_type), *mesh_axes)

    def compute_loss(inputs, others):
        arrays = inputs["features"], inputs["w"], others["labels"]
        options = {"bias": inputs["bias"], "weight": inputs["weight"], "ignore_index": IGNORE_INDEX}
        return impls.backend("jax").linear_cross_entropy(*arrays, **options)

    program = jax.jit(jax.value_and_grad(compute_loss))
    actual = program(*jax.device_put((inputs, others), shardings))
    assert_trees_close(actual, program(inputs, others))


@on_each_mesh
def test_sharded_classes_are_reduced_without_moving_the_logits(axis_type):
    x = make_random_logits((ROW_COUNT, 4000))
    sharded = jax.device_put(x, NamedSharding(make_mesh(axis_type), PartitionSpec(None, "a")))
    assert_softmax(impls.softmax(sharded), x)
    for function in (impls.softmax, jax.grad(partial(impls.cross_entropy, target=np.arange(8)))):
        text = jax.jit(function).lower(sharded).compile().as_text()
        assert "all-reduce" in text
        assert not any(name in text for name in ("all-gather", "all-to-all", "collective-permute"))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only XLA:CPU needs the loop")
def test_only_a_program_for_one_device_has_the_custom_reducer():
    def has_custom_reducer(**options):
        program = jax.jit(impls.backend("jax").softmax, **options)
        return "reducer(" in program.lower(make_random_logits((ROW_COUNT, 8))).as_text()

    sharding = NamedSharding(make_mesh(AxisType.Auto), PartitionSpec(None, "a"))
    assert has_custom_reducer()
    assert not has_custom_reducer(out_shardings=sharding)
