"""Every kernel in every way of dividing a call, and the addresses that it accesses."""

import numpy as np
import pytest
import torch

from impls.backends.triton import launch
from impls.backends.triton.kernels import rows
from impls.testing import make_op_input
from impls.testing.logits import make_edge_case_logits
from tests.backends.triton.tensors import DEVICE, FUNCTIONS, OnDevice, make_labels, make_logits
from tests.support import assert_matches_reference, make_random_logits

OPS = [
    "softmax+logsumexp+temperatures",
    "log_softmax",
    "logsumexp",
    "softmax_vjp",
    "log_softmax_vjp",
    "cross_entropy+ignore_index+weight+none",
    "cross_entropy_and_grad+none+where",
    "cross_entropy_and_grad+soft+smoothing",
    "entropy+where",
    "kl_divergence+close",
    "sample+per_row",
]
LAYOUTS = {
    "cuda": {
        "a shifted row": ((14, 3001), -1),
        "long odd rows": ((350, 50257), -1),
        "long aligned rows": ((14, 65536), -1),
        "a merge pass": ((1, 2**22 + 3), -1),
        "long columns": ((70001, 14), 0),
    },
    "cpu": {"a merge pass": ((7, 4101), -1), "long columns": ((300, 7), 0)},
}[DEVICE]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("op", OPS)
def test_split_rows_match_the_reference(small_limits, op, layout):
    shape, axis = LAYOUTS[layout]
    has_edge_cases = not op.startswith("sample") and 1 not in shape
    x = make_edge_case_logits(shape, axis) if has_edge_cases else make_random_logits(shape)
    op_input = make_op_input(op, x, axis)
    assert_matches_reference(op_input, op_input.run(OnDevice()))


@pytest.mark.parametrize("level_count", [3, 10**6])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_filters_on_long_rows_whose_candidates_do_or_do_not_fit(small_limits, dtype, level_count):
    length = 2051 if DEVICE == "cpu" else 50257
    x = np.random.default_rng(0).integers(level_count, size=(2, length)) * 9 / level_count - 5
    op_input = make_op_input("sample", x.astype(dtype))
    op_input.options = {"top_k": length // 2, "top_p": 0.7}
    assert_matches_reference(op_input, op_input.run(OnDevice()))


def test_a_cooperative_launch_equals_two_passes(small_limits, monkeypatch):
    x = make_logits(*{"cuda": (500, 50257), "cpu": (2, 3001)}[DEVICE])
    labels, launch_cooperatively, outcomes = make_labels(x), launch.launch_cooperatively, []

    def launch_and_record(device, plan, arguments):
        if DEVICE == "cuda":
            outcomes.append(launch_cooperatively(device, plan, arguments))
            return outcomes[-1]
        # The interpreter runs one program at a time, so the others must have stored their partials.
        first_pass = (*arguments[:8], rows.FIRST_PASS.value, *arguments[9:])
        launch.launch_kernel(rows.row_kernel, device, arguments[4], first_pass, 1)
        launch.launch_kernel(rows.row_kernel, device, plan.split_count, arguments, 1)
        outcomes.append(True)
        return True

    results = []
    for replacement in (launch_and_record, lambda *arguments: False):
        monkeypatch.setattr(launch, "launch_cooperatively", replacement)
        results.append(FUNCTIONS.cross_entropy_and_grad(x, labels, reduction="none"))
    assert outcomes == [True]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(5, 7), (3, 1027), (3, 20011)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_out_may_be_x_and_nothing_beside_it_is_written(small_limits, shape, dtype):
    if DEVICE == "cpu":
        shape = (shape[0], min(shape[1], 4101))
    buffer = make_logits(shape[0] + 2, shape[1] + 3, dtype=dtype)
    x, expected = buffer[:-2, :-3], buffer.clone()
    expected[:-2, :-3] = FUNCTIONS.cross_entropy_and_grad(x, make_labels(x))[1]
    assert FUNCTIONS.cross_entropy_and_grad(x, make_labels(x), out=x)[1] is x
    torch.testing.assert_close(buffer, expected, rtol=0, atol=0)


@pytest.mark.skipif(DEVICE != "cpu", reason="it observes the interpreter")
@pytest.mark.parametrize("shape", [(5, 7), (3, 1027), (3, 4101)], ids=str)
def test_nothing_outside_an_array_is_read(small_limits, monkeypatch, shape):
    from triton.runtime.interpreter import interpreter_builder

    buffer = make_logits(shape[0] * shape[1] + 4096, dtype=torch.float16)
    x = buffer[1024 : 1024 + shape[0] * shape[1]].view(shape)
    load, offsets = interpreter_builder.create_masked_load, set()

    def load_and_record(pointers, mask, *arguments):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        indices = (addresses.astype(np.int64) - buffer.data_ptr()) // 2
        offsets.update(indices[(indices >= 0) & (indices < len(buffer))].tolist())
        return load(pointers, mask, *arguments)

    monkeypatch.setattr(interpreter_builder, "create_masked_load", load_and_record)
    FUNCTIONS.cross_entropy(x, torch.tensor([-1, shape[1], 2, 0, 10**6])[: len(x)])
    FUNCTIONS.sample(x, torch.zeros(len(x), dtype=torch.float64), top_k=3)
    assert offsets == set(range(1024, 1024 + x.numel()))
