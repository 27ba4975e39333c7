"""Tensors without values show that no op makes a tensor elsewhere, or reads one on the host."""

import os

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import impls
from impls.core.types import unpack_results
from impls.ops import OP_SCHEMAS
from tests.backends.triton.programs import PROGRAMS
from tests.support import run_python


def test_every_op_has_a_program():
    assert PROGRAMS.keys() == {
        name for name, schema in OP_SCHEMAS.items() if not schema.is_internal
    }


@pytest.mark.parametrize("name", PROGRAMS)
def test_fake_cuda_tensors_give_cuda_tensors(name):
    with FakeTensorMode():
        outputs = unpack_results(PROGRAMS[name](torch.empty(6, 300, device="cuda")))
    assert {output.device.type for output in outputs} == {"cuda"}


def test_launches_and_backward_passes_stay_on_a_meta_device():
    """Reading a meta tensor raises, and the profiler reports any allocation on the CPU."""
    output = run_python(
        """
        import torch
        from torch.profiler import ProfilerActivity, profile
        from torch.utils._pytree import tree_leaves
        from tests.backends.triton.compilation import redirect_launches
        from tests.backends.triton.programs import PROGRAMS, run_with_backward

        tensors = []
        redirect_launches(lambda *call, **options: tensors.extend(tree_leaves(call)))
        for name in PROGRAMS:
            for x in (torch.empty(6, n, device="meta") for n in (300, 50257, 2**22)):
                run_with_backward(name, x)
                with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
                    tensors += run_with_backward(name, x)
                # PyTorch itself wraps a Python number in a tensor of at most 8 bytes.
                sizes = [event.self_cpu_memory_usage for event in profiler.events()]
                assert max(sizes) <= 16, name
        print({tensor.device.type for tensor in tensors if isinstance(tensor, torch.Tensor)})
        """
    )
    assert output == "{'meta'}\n"


def test_cpu_calls_do_not_import_triton():
    source = """
        import sys, numpy as np, impls
        impls.fastest(np.zeros((2, 3), np.float32)), impls.available_backends()
        print("triton" in sys.modules, "impls.backends.triton.launch" in sys.modules)
        """
    assert (
        run_python(source, TRITON_INTERPRET=os.environ.get("TRITON_INTERPRET", 0))
        == "False False\n"
    )


def test_without_a_gpu_or_the_interpreter_the_error_names_both(monkeypatch):
    from impls.backends import triton

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(triton, "has_gpu", lambda: False)
    with pytest.raises(ImportError, match="NVIDIA GPU, or TRITON_INTERPRET=1"):
        triton.BACKEND.check_available()


def test_another_device_is_rejected():
    with pytest.raises(TypeError, match="x is on the device meta"):
        impls.softmax(torch.empty(2, 3, device="meta"))
