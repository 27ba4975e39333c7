"""What Triton's compiler makes of each kernel for two GPUs. It needs neither of them."""

import json

import pytest

from tests.support import run_python

WRITES_ELEMENTS = {"softmax", "log_softmax", "softmax_vjp", "log_softmax_vjp"}
WRITES_ELEMENTS |= {"labels", "probabilities", "capped labels", "capped probabilities"}
WRITES_ELEMENTS |= {"log_probs_vjp", "entropy_vjp", "kl_divergence_vjp", "kl_divergence_other_vjp"}


@pytest.mark.parametrize("regime", ["short rows", "in registers", "long odd", "very long"])
@pytest.mark.parametrize(("capability", "dtype"), [(80, "float32"), (90, "bfloat16")])
def test_no_register_spills_and_128_bit_accesses(capability, dtype, regime):
    source = "import sys, tests.backends.triton.compilation as c; c.main(*sys.argv[1:])"
    output = run_python(source, capability, dtype, regime, timeout=900, TRITON_INTERPRET=0)
    calls = [*map(json.loads, output.splitlines())]
    assert len(calls) == 19
    for call in calls:
        kernels = call["kernels"]
        assert kernels and not any(kernel["stack_bytes"] for kernel in kernels), call
        assert "ld" in kernels[0]["wide_accesses"], call
        if call["call"] in WRITES_ELEMENTS:
            assert kernels[-1]["wide_accesses"] == ["ld", "st"], call
