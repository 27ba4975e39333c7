"""`impls.fastest`."""

import time

import jax  # noqa: F401 (`fastest` times the jax backend only if JAX is imported)
import numpy as np
import pytest

import impls
from tests.support import make_random_logits, run_python


@pytest.mark.parametrize(
    ("op", "expected_name"),
    [("softmax", "python"), ("softmax_vjp", "jax"), ("cross_entropy_and_grad", "numpy")],
)
def test_fastest_skips_incorrect_backends_and_does_not_modify_the_input(
    monkeypatch, op, expected_name
):
    """On a mock clock, numba takes the least time but returns incorrect results."""
    original, now = getattr(impls.Backend, op), [0.0]

    def run_with_mock_clock(backend, x, *arguments, **options):
        now[0] += {"numba": 1, expected_name: 2}.get(backend.name, 3)
        return original(backend, x / 2 if backend.name == "numba" else x, *arguments, **options)

    monkeypatch.setattr(impls.Backend, op, run_with_mock_clock)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    x = make_random_logits((4, 5))
    assert impls.fastest(x, op).name == expected_name
    np.testing.assert_array_equal(x, make_random_logits((4, 5)))


def test_fastest_does_not_import_jax_or_run_python_on_large_input():
    program = """
        import sys, numpy as np, impls
        impls.fastest(np.zeros((20, 100)))
        print("jax" in sys.modules, "impls.backends.python" in sys.modules)
    """
    assert run_python(program).split() == ["False", "False"]


def test_fastest_rejects_invalid_arguments():
    with pytest.raises(ValueError, match="unknown op 'argmax'"):
        impls.fastest([1, 2], "argmax")
    with pytest.raises(ValueError, match="empty"):
        impls.fastest([])
    with pytest.raises(TypeError, match="x must hold"):
        impls.fastest(["a"])
