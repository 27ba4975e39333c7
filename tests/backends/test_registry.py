"""Loading a backend by name."""

import pytest

import impls


def test_all_five_backends_load():
    assert impls.available_backends()[:5] == ["python", "numpy", "numba", "jax", "triton"]


def test_the_error_for_an_unknown_name_lists_the_backends():
    with pytest.raises(ValueError, match=r"'cuda'.*python, numpy, numba, jax"):
        impls.backend("cuda")
