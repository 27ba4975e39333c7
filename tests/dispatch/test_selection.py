"""The backend that a top-level function selects, and its fallback if numba does not load."""

import jax
import numpy as np
import pytest

import impls
from tests.support import run_python


def test_the_type_of_x_selects_the_backend():
    assert isinstance(impls.softmax(jax.numpy.zeros(2), where=[True, False]), jax.Array)
    assert isinstance(impls.softmax([0, 0], where=jax.numpy.ones(2, bool)), np.ndarray)
    loaded_modules = run_python(
        "import sys, impls; impls.softmax([0]); print(*sys.modules)"
    ).split()
    assert "impls.backends.numba" in loaded_modules
    assert "jax" not in loaded_modules


def test_numpy_is_the_fallback_without_numba_and_jax():
    output_lines = run_python("""
        import sys
        sys.modules.update(numba=None, jax=None, sklearn=None, triton=None)
        import impls
        print(impls.available_backends(), impls.softmax([0, 0]))
        for load in (lambda: impls.backend("jax"), lambda: impls.SoftmaxRegression):
            try:
                load()
            except ImportError as error:
                print(error)
    """).splitlines()
    assert output_lines == [
        "['python', 'numpy'] [0.5 0.5]",
        "jax is not installed. Install it with: pip install jax",
        "scikit-learn is not installed. Install it with: pip install scikit-learn",
    ]


@pytest.mark.parametrize(
    ("removal", "cause"),
    [
        ("sys.modules['llvmlite.binding'] = None", "llvmlite.binding"),
        ("del llvmlite.binding.get_host_cpu_name", "get_host_cpu_name"),
    ],
)
def test_an_incompatible_llvmlite_gives_one_warning_with_the_cause(removal, cause):
    [warning] = run_python(f"""
        import sys, warnings, llvmlite.binding, impls
        {removal}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert impls.softmax([0, 0]).tolist() == [0.5, 0.5]
            assert impls.logsumexp([3]) == 3
        for warning in caught:
            print(warning.message)
    """).splitlines()
    assert cause in warning and "numpy backend" in warning and "pip install" not in warning
