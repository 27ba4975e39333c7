"""Calls that machine code takes from Python behave as they do in Python.

The first call with given argument types installs the fast path, so each test calls twice.
"""

import gc
import sys
import weakref

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import impls
from impls.core.tensors import view_as_array
from tests.support import run_python

LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.transpose(0, 2),
    "sliced": lambda x: x[1:, ::2, 3:],
    "broadcast": lambda x: x[:1].expand(4, -1, -1),
    "last element": lambda x: x[-1, -1, -1],
    "empty": lambda x: x[:0],
}


@pytest.fixture(autouse=True)
def install_fast_path():
    impls.softmax(torch.zeros(2))


def list_python_calls(function):
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        function()
    finally:
        sys.setprofile(None)
    return names


@pytest.mark.skipif(sys.platform == "win32", reason="PyTorch's C functions are in another library")
def test_repeated_call_skips_dispatch_in_python():
    x = torch.zeros(3, 4)
    impls.softmax(x)
    names = list_python_calls(lambda: impls.softmax(x))
    assert "softmax" in names
    assert not {"dispatch_by_mode", "view_as_array", "view_as_tensor"} & set(names)


@pytest.mark.parametrize("row_length", [7, 1001])  # a copied result, and one that is a view
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16])
def test_result_equals_that_of_an_array(dtype, layout, row_length):
    x = LAYOUTS[layout](torch.randn(3, 5, row_length).mul(3).to(dtype))
    expected = impls.softmax(view_as_array(x, "x"))
    for _ in range(2):
        actual = view_as_array(impls.softmax(x), "the result")
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("row_length", [7, 50_000])
def test_references_are_released(row_length):
    x, out = torch.randn(3, row_length), torch.empty(3, row_length)
    labels, bad_labels = torch.arange(3), torch.full((3,), -5)

    def call_each_route():
        with pytest.raises(ValueError, match="label -5"):
            impls.cross_entropy(x, bad_labels)
        with pytest.raises(TypeError, match="meta"):
            impls.cross_entropy(x, labels.to("meta"))
        assert impls.cross_entropy_and_grad(x, labels, out=out)[1] is out
        return [*map(weakref.ref, (impls.softmax(x), *impls.cross_entropy_and_grad(x, labels)))]

    def count_references():
        gc.collect()
        return [*map(sys.getrefcount, (x, out, labels, bad_labels))]

    call_each_route()
    expected = count_references()
    assert [reference() for reference in call_each_route()] == [None] * 3
    assert count_references() == expected


def test_grad_mode_decides_whether_a_call_is_recorded():
    x = torch.zeros(3, requires_grad=True)
    assert impls.softmax(x).requires_grad
    with torch.no_grad():
        assert not impls.softmax(x).requires_grad
    with torch.inference_mode():
        assert impls.softmax(x).is_inference()


def test_modes_intercept_the_call():
    names = []

    def record_call(self, function, types, args=(), kwargs=None):
        names.append(str(function))
        return function(*args, **(kwargs or {}))

    class FunctionMode(TorchFunctionMode):
        __torch_function__ = record_call

    class DispatchMode(TorchDispatchMode):
        __torch_dispatch__ = record_call

    x = torch.zeros(3)
    for mode in (FunctionMode(), DispatchMode()):
        names.clear()
        with mode:
            impls.softmax(x)
        assert any(name.startswith("impls.softmax") for name in names)


def test_forward_mode_keeps_the_tangent():
    with forward_ad.dual_level():
        x = forward_ad.make_dual(torch.randn(3), torch.randn(3))
        assert_close(*(forward_ad.unpack_dual(y) for y in (impls.softmax(x), x.softmax(0))))


def test_tensors_without_dense_memory_raise_or_are_materialized(capfd):
    with pytest.raises(TypeError, match="cannot be read as an array"):
        impls.softmax(torch.eye(2).to_sparse())
    with pytest.raises(TypeError, match="meta"):
        impls.softmax(torch.empty(2, device="meta"))
    assert impls.softmax(torch._efficientzerotensor(3)[1:]).tolist() == [0.5, 0.5]
    assert not capfd.readouterr().err


def test_calls_work_without_the_dlpack_exchange_table():
    program = """
        import torch, impls
        del torch.Tensor.__dlpack_c_exchange_api__
        print(*[impls.softmax(torch.zeros(2)).tolist() for _ in range(2)])
    """
    assert run_python(program) == "[0.5, 0.5] [0.5, 0.5]\n"
