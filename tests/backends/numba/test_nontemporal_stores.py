"""Non-temporal stores, used for outputs that exceed the cache, change no bit of the result."""

import pytest

from impls.backends.numba.codegen import cpu
from tests.backends.numba.kernel_calls import KernelCall, allocate_aligned_like
from tests.support import DTYPES, make_labels, make_random_logits

LAYOUTS = {
    "rows": ((37, 1531), -1),
    "short rows of whole cache lines": ((70, 96), -1),
    "split rows": ((2, 140001), -1),
    "columns": ((17, 3008), 0),
}
CALLS = {
    "softmax": lambda x, axis: KernelCall("softmax", x, axis),
    "log_softmax": lambda x, axis: KernelCall("log_softmax", x, axis),
    "softmax_vjp": lambda x, axis: KernelCall("softmax_vjp", abs(x) / 3, x, axis),
    "log_softmax_vjp": lambda x, axis: KernelCall("log_softmax_vjp", -abs(x), x, axis),
    "label loss": lambda x, axis: KernelCall(
        "cross_entropy_and_grad", x, make_labels(x, axis), axis
    ),
    "soft loss": lambda x, axis: KernelCall(
        "cross_entropy_and_grad", x, abs(x), axis, reduction="sum"
    ),
}
CASES = [
    (name, dtype)
    for name in CALLS
    for dtype in (DTYPES if name in ("softmax", "label loss") else DTYPES[::2])
]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_results_are_identical_at_any_alignment(monkeypatch, dtype, layout, name):
    shape, axis = LAYOUTS[layout]
    call = CALLS[name](make_random_logits(shape, dtype), axis)

    def allocate_outputs(offset):
        return [*call.outputs[:-1], allocate_aligned_like(call.outputs[-1], offset)]

    def create_runner(is_nontemporal):
        monkeypatch.setattr(cpu, "L3_BYTES", 0 if is_nontemporal else 2**40)
        assert call.plan(allocate_outputs(0)).config.uses_nontemporal_stores == is_nontemporal
        return call.create_runner()

    def compute_output_bytes(runner, offset):
        outputs = allocate_outputs(offset)
        runner(*call.inputs, *outputs)
        return [output.tobytes() for output in outputs]

    expected = compute_output_bytes(create_runner(is_nontemporal=False), 0)
    assert any(expected[-1])
    nontemporal_runner = create_runner(is_nontemporal=True)
    for offset in range(64):
        assert compute_output_bytes(nontemporal_runner, offset) == expected
