"""The `rng` argument of `sample`, and `top_log_probs`, for each array type."""

from functools import partial

import dask.array as da
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from scipy import stats

import impls
from impls.kinds import get_adapter
from tests.support import assert_close, make_random_logits

ROW = np.log(np.float32([0.04, 0.3, 0.1, 0.2, 0.01, 0.35]))
FILTERS_AND_WEIGHTS = {
    "temperature": (0.5, np.exp(2.0 * ROW)),
    "top_k": (3, [0, 0.3, 0, 0.2, 0, 0.35]),
    "top_p": (0.9, [0, 0.3, 0.1, 0.2, 0, 0.35]),
    "min_p": (0.1, [0.04, 0.3, 0.1, 0.2, 0, 0.35]),
}
RNG_SOURCES = {
    "NumPy generator": (np.asarray, lambda: np.random.default_rng(0)),
    "PyTorch generator": (torch.tensor, lambda: torch.Generator().manual_seed(0)),
    "PyTorch default generator": (torch.tensor, lambda: torch.manual_seed(0) and None),
    "JAX key": (jnp.asarray, lambda: jax.random.key(0)),
}
X = make_random_logits((6, 40))


@pytest.mark.parametrize("name", FILTERS_AND_WEIGHTS)
@pytest.mark.parametrize("source", RNG_SOURCES)
@pytest.mark.parametrize("padding", [0, 40])
def test_frequencies_pass_a_chi_square_test(name, source, padding):
    (value, weights), (convert, make_rng) = FILTERS_AND_WEIGHTS[name], RNG_SOURCES[source]
    x = convert(np.tile(np.pad(ROW, (0, padding), constant_values=-np.inf), (20000, 1)))
    indices = impls.sample(x, make_rng(), **{name: value})
    assert type(indices) is type(x)
    counts, weights = np.bincount(np.asarray(indices), minlength=6), np.float64(weights)
    assert counts[np.flatnonzero(weights)].sum() == 20000
    expected = 20000 * weights[weights > 0] / weights.sum()
    assert stats.chisquare(counts[weights > 0], expected).pvalue > 0.001


def test_sample_consumes_one_uniform_per_row(backend):
    x = make_random_logits((3, 5, 4))
    actual_rng = np.random.default_rng(7)
    expected_rng = np.random.default_rng(7)
    expected = backend.sample(x, expected_rng.random((3, 4)), 1).tolist()
    for rng in (actual_rng, 7, np.array([7]), np.random.PCG64(7)):
        assert backend.sample(x, rng, 1).tolist() == expected
    assert actual_rng.random() == expected_rng.random()
    assert type(backend.sample([0, 1])) is np.int64


def test_other_array_types_sample_the_same_indices_as_numpy():
    expected, temperature = impls.sample(X, 0, top_k=9).tolist(), np.ones((6, 1))
    for x in (pd.DataFrame(X), torch.tensor(X, requires_grad=True), da.from_array(X, (4, 15))):
        assert np.asarray(impls.sample(x, 0, top_k=9, temperature=temperature)).tolist() == expected
    x = xr.DataArray(X.T, {"prompt": [*"abcdef"]}, ("token", "prompt"))
    top_k = xr.full_like(x.prompt, 9, int)[::-1]
    indices = impls.sample(x, 0, "token", top_k=top_k)
    xr.testing.assert_equal(indices, x.prompt.copy(data=expected))


def test_a_dask_array_needs_a_known_row_count():
    x = da.from_array(X, 3)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        impls.sample(x[x[:, 0] > 0], 0)


def test_top_log_probs_drops_the_coordinates_along_the_axis():
    x = xr.DataArray(X[:2, :3], {"prompt": ["a", "b"], "token": [*"xyz"]})
    for k in (2, 3):
        for result in impls.top_log_probs(x, k, "token"):
            assert result.dims == x.dims and list(result.coords) == ["prompt"]


@pytest.mark.parametrize("functions", [impls, impls.backend("jax")], ids=["kernels", "jax"])
def test_keys_under_jax_transformations(functions):
    def sample_index(x, key, top_p):
        return functions.sample(x, key, top_p=top_p, top_k=20, temperature=0.9)

    x, keys = jnp.asarray(X), jax.random.split(jax.random.key(1), 6)
    top_p = jnp.linspace(0.5, 1, 6)
    uniforms = np.array([int(jax.random.bits(key, (2,))[0]) / 2**32 for key in keys])
    expected = impls.sample(X, uniforms, top_p=np.array(top_p)[:, None], top_k=20, temperature=0.9)
    for indices in (
        jnp.stack([*map(sample_index, x, keys, top_p, strict=True)]),
        jax.jit(jax.vmap(sample_index))(x, keys, top_p),
        jax.vmap(jax.jit(sample_index))(x, keys, top_p),
        jax.lax.map(lambda arguments: sample_index(*arguments), (x, keys, top_p)),
    ):
        assert indices.dtype == jnp.int32 and indices.tolist() == expected.tolist()
    gradient = jax.grad(lambda row: row[sample_index(row, keys[0], top_p[0])])(x[0])
    assert gradient.tolist() == np.eye(40)[expected[0]].tolist()
    assert jax.jit(lambda x: functions.top_log_probs(x, 2))(x)[1].dtype == jnp.int32

    assert jax.jit(sample_index)(x[0], keys[0], 1.5) == -1
    assert jax.jit(sample_index)(x[0] * jnp.nan, keys[0], 0.5) == -1
    with pytest.raises(TypeError, match="rng must be a key"):
        functions.sample(x)


def test_uniforms_from_a_key_exceed_float32_precision():
    uniforms = np.asarray(get_adapter("jax").draw_uniform(jax.random.key(0), (99,), (), None))
    assert uniforms.dtype == np.float64 and 0 <= uniforms.min() < uniforms.max() < 1
    assert (uniforms * 2**48 % 1).any()


def test_tensors_under_pytorchs_transformations():
    def sample_index(x, rng=None):
        return impls.sample(x, rng, top_k=9, temperature=0.9)

    x = torch.tensor(X)
    torch.manual_seed(0)
    expected = sample_index(x).tolist()
    for call in (
        torch.compile(sample_index, backend="aot_eager", fullgraph=True),
        torch.vmap(sample_index, randomness="different"),
        lambda x: torch.compile(sample_index, backend="aot_eager")(
            x, torch.Generator().manual_seed(0)
        ),
    ):
        torch.manual_seed(0)
        assert call(x).tolist() == expected
    assert torch.compile(sample_index, backend="aot_eager")(x * torch.nan).tolist() == [-1] * 6


ROW_GENERATORS = {
    "NumPy": (np.asarray, np.random.default_rng),
    "NumPy generators for a tensor": (torch.tensor, np.random.default_rng),
    "PyTorch": (torch.tensor, lambda seed: torch.Generator().manual_seed(seed)),
    "JAX": (jnp.asarray, jax.random.key),
    "JAX raw keys": (jnp.asarray, jax.random.PRNGKey),
}


@pytest.mark.parametrize("source", ROW_GENERATORS)
@pytest.mark.parametrize("num_samples", [None, 5])
def test_a_row_with_its_own_generator_depends_on_no_other_row(source, num_samples):
    convert, make_rng = ROW_GENERATORS[source]
    sample = partial(impls.sample, temperature=9.0, num_samples=num_samples)
    expected = np.array([sample(convert(row), make_rng(i)).tolist() for i, row in enumerate(X)])
    generators = [*map(make_rng, range(6))]
    actual = sample(convert(X.reshape(2, 3, 40).transpose(0, 2, 1)), generators, 1)
    assert actual.tolist() == expected.reshape(2, 3, *expected.shape[1:]).tolist()
    assert (
        sample(convert(X[[4, 1]]), (make_rng(4), make_rng(1))).tolist() == expected[[4, 1]].tolist()
    )
    with pytest.raises(ValueError, match="rng has 5 generators, but x has 6 rows"):
        sample(convert(X), generators[:5])


def test_a_list_of_ints_is_one_seed():
    seed = [*range(6)]
    assert impls.sample(X, seed).tolist() == impls.sample(X, np.random.default_rng(seed)).tolist()


@pytest.mark.parametrize("functions", [impls, impls.backend("jax")], ids=["kernels", "jax"])
def test_an_array_of_keys_under_jit_matches_vmap(functions):
    sample = partial(
        functions.sample, top_k=9, temperature=9.0, num_samples=3, return_log_prob=True
    )
    x, keys = jnp.asarray(X), jax.random.split(jax.random.key(1), 6)
    (indices, log_probs), expected = jax.jit(sample)(x, keys), jax.vmap(sample)(x, keys)
    assert indices.tolist() == expected[0].tolist()
    assert_close(log_probs, expected[1])
    assert (indices.dtype, log_probs.dtype) == (jnp.int32, jnp.float32)


def test_several_draws_under_pytorchs_transformations():
    def sample_with_log_prob(x):
        return impls.sample(x, top_k=9, temperature=9.0, num_samples=3, return_log_prob=True)

    results = []
    for call in (
        sample_with_log_prob,
        torch.compile(sample_with_log_prob, backend="aot_eager", fullgraph=True),
        torch.vmap(sample_with_log_prob, randomness="different"),
    ):
        torch.manual_seed(0)
        indices, log_probs = call(x := torch.tensor(X, requires_grad=True))
        results.append((indices, log_probs, torch.autograd.grad(log_probs.sum(), x)))
    torch.testing.assert_close(results[1:], results[:1] * 2)


def test_a_rejected_row_under_jit_does_not_affect_the_gradient_of_the_others():
    def compute_total(x):
        return impls.sample(x, np.full(len(x), 0.5), top_k=9, return_log_prob=True)[1].sum()

    differentiate = jax.jit(jax.grad(compute_total))
    gradient = differentiate(np.where(np.arange(6)[:, None] == 0, -np.inf, X))
    assert_close(gradient[0], np.zeros(40))
    assert_close(gradient[1:], differentiate(X)[1:])
