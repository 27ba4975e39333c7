"""A backend that supports some ops, or another device, needs no change outside its own module."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import impls
from impls.backends import registry
from impls.core.backend import BackendImplementation, UnsupportedOpError
from impls.core.spec import CallShapes
from impls.core.tensors import get_torch_dtype
from impls.core.types import pack_results
from impls.dispatch.table import OP_TABLES
from impls.testing import linear
from tests.differentiable import make_differentiable_calls
from tests.support import assert_close


@pytest.fixture
def register_backend(monkeypatch):
    def register_implementation(name, implementation):
        load_backend = registry.load_backend
        monkeypatch.setattr(
            registry,
            "load_backend",
            lambda key: implementation if key == name else load_backend(key),
        )
        monkeypatch.setitem(OP_TABLES, name, impls.Backend(name))
        return OP_TABLES[name]

    return register_implementation


class LossOnlyBackend(BackendImplementation):
    def supports(self, spec):
        return spec.kernel_name == "cross_entropy"

    def compile(self, spec):
        return registry.load_backend("numpy").compile(spec)


def test_missing_op_runs_its_decomposition_or_raises(register_backend):
    backend = register_backend("loss-only", LossOnlyBackend())
    arrays = linear.make_inputs(5, 4, 3, np.float64)
    assert_close(backend.linear_cross_entropy(*arrays), linear.compute_reference(*arrays)[0], 1e-12)
    with pytest.raises(UnsupportedOpError, match=r"the loss-only backend .* softmax"):
        backend.softmax([0, 1])


class MetaBackend(BackendImplementation):
    """Returns outputs of the right shapes. Reading a meta tensor's values raises."""

    array_library = "torch"

    def supports_device(self, spec):
        return spec.device == "meta"

    def supports(self, spec):
        return not spec.op_name.startswith("linear")

    def compile(self, spec):
        def allocate_outputs(*arguments):
            shapes, x = CallShapes(spec, arguments), arguments[0]
            return pack_results(
                [
                    x.new_empty(shapes.get_shape(output), dtype=get_torch_dtype(output.dtype))
                    for output in spec.outputs
                ]
            )

        return allocate_outputs


@pytest.fixture
def meta_logits(register_backend, monkeypatch):
    register_backend("meta", MetaBackend())
    # Calls go through the mock's own table, so no kernel of it stays cached for other tests.
    for name in impls.__all__:
        if hasattr(impls.Backend, name):
            monkeypatch.setattr(impls, name, getattr(OP_TABLES["meta"], name))
    return torch.empty(3, 4, device="meta", requires_grad=True)


class RejectOtherDevices(TorchDispatchMode):
    """Fails if an array is created anywhere but on the meta device."""

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        assert not (torch.is_tensor(result) and result.ndim and not result.is_meta), function
        return result


def make_meta_calls():
    labels = torch.zeros(3, dtype=torch.int64, device="meta")
    return make_differentiable_calls(lambda array, like: torch.tensor(array).to(like)) | {
        "entropy": impls.entropy,
        "kl_divergence": lambda x: impls.kl_divergence(x, 2 * x, temperature=x[:, :1]),
        "top_log_probs": lambda x: impls.top_log_probs(x, 2)[0],
        "linear": lambda x: impls.linear_cross_entropy(x, 2 * x, labels, ignore_index=1),
        "linear per row": lambda x: impls.linear_cross_entropy(
            x, 2 * x, labels, weight=x[:, 0], reduction="none"
        ),
    }


@pytest.mark.parametrize("name", make_meta_calls())
def test_backward_pass_stays_on_the_device_and_reads_no_value(meta_logits, name):
    call = make_meta_calls()[name]
    assert torch.autograd.grad(call(meta_logits).sum(), meta_logits)[0].is_meta
    loss = call(meta_logits).square().sum()
    with RejectOtherDevices():
        [gradient] = torch.autograd.grad(loss, meta_logits, create_graph=True)
        assert torch.autograd.grad(gradient.sum(), meta_logits)[0].shape == (3, 4)


def test_device_call_checks_shapes_and_devices(meta_logits):
    assert impls.sample(meta_logits.detach(), top_k=2).is_meta
    with pytest.raises(ValueError, match="target must have shape"):
        impls.cross_entropy(meta_logits, [0, 1])
    with pytest.raises(TypeError, match="g is on the device cpu"):
        impls.softmax_vjp(meta_logits, torch.zeros(4))
