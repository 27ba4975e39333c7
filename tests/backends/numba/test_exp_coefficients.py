"""`scripts/fit_exp.py` reproduces the coefficients that the kernels use."""

import runpy

import numpy as np
import pytest

from impls.backends.numba.ir.elementary import FLOAT_FORMATS
from tests.support import ROOT

SCRIPT = runpy.run_path(str(ROOT / "scripts" / "fit_exp.py"))


@pytest.mark.parametrize(("bits", "name"), SCRIPT["FITS"])
def test_the_script_reproduces_the_coefficients(bits, name):
    coefficients, error = SCRIPT["fit_exp"](*SCRIPT["FITS"][bits, name])
    expected = getattr(FLOAT_FORMATS[bits], f"{name}_exp_coefficients")
    np.testing.assert_allclose(coefficients, expected, rtol=1e-4)
    assert error < np.finfo(f"float{bits}").eps * (0.03 if name == "precise" else 1)
