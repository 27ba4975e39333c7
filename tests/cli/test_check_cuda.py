"""`check --device cuda`."""

import pytest
import torch

from impls.testing import assert_conforms
from tests.support import ROOT

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def check_on_gpu(function):
    return assert_conforms(function, "softmax", dtypes=["float32"], device="cuda", quick=True)


def make_side_stream_softmax(waits_for_input, waits_for_result):
    def softmax(x):
        x = x.detach()
        y, current, side = torch.empty_like(x), torch.cuda.current_stream(), torch.cuda.Stream()
        if waits_for_input:
            side.wait_stream(current)
        with torch.cuda.stream(side):
            y.copy_(torch.softmax(x, -1))
        if waits_for_result:
            current.wait_stream(side)
        return y

    return softmax


def test_pytorch_passes_with_streams_and_gradients():
    report = check_on_gpu(torch.softmax)
    statuses = {finding.check_name: finding.status for finding in report.findings}
    assert statuses["streams"] == statuses["gradients"] == statuses["unwritten output"] == "PASS"


def test_side_stream_that_is_synchronized_both_ways_passes():
    assert check_on_gpu(make_side_stream_softmax(True, True)).case_count


@pytest.mark.parametrize("waits", [(False, True), (True, False)])
def test_work_on_another_stream_fails(waits):
    with pytest.raises(AssertionError, match="FAIL"):
        check_on_gpu(make_side_stream_softmax(*waits))


def test_work_on_the_default_stream_fails():
    def softmax(x):
        with torch.cuda.stream(torch.cuda.default_stream()):
            return torch.softmax(x, -1)

    with pytest.raises(AssertionError, match="FAIL: streams"):
        check_on_gpu(softmax)


def test_unwritten_zeros_fail():
    def softmax(x):
        y = torch.softmax(x, -1)
        return torch.where(x == -torch.inf, torch.empty_like(y), y)

    with pytest.raises(AssertionError, match=r"FAIL: (masked rows|unwritten output)"):
        check_on_gpu(softmax)


def test_triton_kernel_passes_in_a_child_process(run_cli):
    options = "--device=cuda", "--dtype=float32", "--quick"
    assert "on cuda" in run_cli("check", ROOT / "tests/testing/triton_softmax.py", *options)
