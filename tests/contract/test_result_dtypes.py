"""Losses and other per-row results of 16-bit input are float32. Gradients are not widened."""

import ml_dtypes
import numpy as np
import pytest

from tests.support import assert_close

pytestmark = pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])


def test_default_and_explicit_dtypes(backend, dtype):
    x, labels = np.array([[0, 1], [2, 0]], dtype), np.array([0, 1])
    for options, expected in (({}, np.float32), ({"dtype": dtype}, dtype)):
        loss, gradient = backend.cross_entropy_and_grad(x, labels, **options)
        results = (
            loss,
            backend.cross_entropy(x, labels, reduction="none", **options),
            backend.entropy(x, **options),
            backend.kl_divergence(x, x[::-1], **options),
            *backend.log_probs(x, labels, return_entropy=True, **options),
            *backend.linear_log_probs(x, x, labels, return_entropy=True, **options),
            backend.linear_kl_divergence(x, x, x[::-1], x, **options),
        )
        assert [result.dtype for result in results] == [expected] * 9
        assert gradient.dtype == dtype
    assert backend.logsumexp(x).dtype == backend.top_log_probs(x, 1)[0].dtype == dtype
    assert backend.sample(x, np.zeros(2), return_log_prob=True)[1].dtype == np.float32


def test_sum_of_losses_does_not_overflow(fast_backend, dtype):
    x, labels = np.zeros((8192, 4096), dtype), np.zeros(8192, int)
    assert_close(fast_backend.cross_entropy(x, labels, reduction="sum"), 68139.14)


def test_linear_loss_resolves_a_small_weight_update(backend, dtype):
    x, w = np.ones((1, 1), dtype), np.array([[0], [2**-10]], dtype)
    loss, (dx, dw, _) = backend.linear_cross_entropy_and_grad(x, w, [0], reduction="none")
    assert (loss.dtype, dx.dtype, dw.dtype) == (np.float32, dtype, dtype)
    assert_close(loss, [0.6936356], 1e-6)
