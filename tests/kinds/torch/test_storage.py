"""A tensor's storage is checked before it is read, and stays resizable."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import impls
from tests.support import run_python

LABELS = torch.tensor([0, 2, 1])
CALLS = {
    "softmax": impls.softmax,
    "g": lambda tensor: impls.softmax_vjp(torch.ones(3, 4), tensor),
    "g of an array": lambda tensor: impls.softmax_vjp(np.ones((3, 4)), tensor.detach()),
    "numpy backend": impls.backend("numpy").softmax,
    "operator": lambda tensor: torch.ops.impls.naive_softmax(tensor, [1], "auto"),
    "linear x": lambda tensor: impls.linear_cross_entropy(tensor, torch.ones(3, 4), LABELS),
    "linear w": lambda tensor: impls.linear_cross_entropy(torch.ones(3, 4), tensor, LABELS),
}
VIEWS = {
    "whole": lambda base: base.view(3, 4),
    "transposed": lambda base: base.view(4, 3).T,
    "offset and broadcast": lambda base: base[8:].expand(3, 4),
}


@pytest.fixture(autouse=True, scope="module")
def operators():
    import impls.kinds.torch  # noqa: F401


@pytest.mark.parametrize("byte_count", [0, 44])
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", CALLS)
def test_view_beyond_its_storage_raises(name, view, byte_count):
    tensor = VIEWS[view](torch.zeros(12))
    tensor.untyped_storage().resize_(byte_count)
    with pytest.raises((RuntimeError, TypeError), match="48 bytes of storage"):
        CALLS[name](tensor)


def test_freed_out_raises():
    out = torch.zeros(3, 4)
    out.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"^out .* freed"):
        impls.softmax(torch.ones(3, 4), out=out)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CALLS)
def test_input_storage_stays_resizable(name, dtype):
    tensor = torch.ones(3, 4, dtype=dtype, requires_grad=True)
    result = CALLS[name](tensor)
    if torch.is_tensor(result):
        result.sum().backward()
    assert tensor.untyped_storage().resize_(0).nbytes() == 0


def test_linear_loss_trains_under_fully_shard():
    program = """
        import torch, impls
        from torch.distributed.fsdp import fully_shard

        class Head(torch.nn.Linear):
            def forward(self, x, labels):
                return impls.linear_cross_entropy(x, self.weight, labels, bias=self.bias)

        torch.distributed.init_process_group("fake", rank=0, world_size=1)
        head, x, labels = Head(4, 3), torch.randn(5, 4), torch.arange(5) % 3
        loss = torch.nn.functional.cross_entropy(x @ head.weight.T + head.bias, labels)
        [expected] = torch.autograd.grad(loss, head.weight)
        fully_shard(head, mesh=torch.distributed.init_device_mesh("cpu", (1,)))
        head(x, labels).backward()
        torch.testing.assert_close(head.weight.grad.to_local(), expected)
    """
    run_python(program)


def test_zero_tensor_cotangent():
    x = torch.ones(3, 4, requires_grad=True)
    losses = [
        impls.cross_entropy(x, LABELS),
        impls.linear_cross_entropy(x, x, LABELS),
        impls.linear_cross_entropy(x, x, LABELS, reduction="none"),
    ]
    for result in (impls.softmax(x), impls.log_softmax(x), impls.entropy(x), *losses):
        assert_close(torch.autograd.grad(torch.sgn(result).sum(), x)[0], torch.zeros(3, 4))


def test_negative_bit_input_and_cotangent():
    def apply_conjugate(y):
        return (torch.complex(y.detach(), y).conj() * (1 + 2j)).real[0]

    negated = torch.tensor([1j, 2j]).conj().imag
    assert_close(impls.softmax(negated), torch.tensor([-1.0, -2.0]).softmax(0))
    assert_close(impls.softmax_vjp(np.float32([0.5, 0.5]), negated), np.float32([0.25, -0.25]))
    x = torch.tensor([0.0, 1.0], requires_grad=True)
    for differentiate in (
        lambda y: torch.autograd.grad(y, x, negated),
        lambda y: torch.autograd.grad(apply_conjugate(y), x),
    ):
        assert_close(differentiate(impls.softmax(x)), differentiate(x.softmax(0)))
    impls.softmax(torch.zeros(2), out=negated)
    assert negated.tolist() == [0.5, 0.5]


def test_out_rejects_inference_tensor_outside_inference_mode():
    with torch.inference_mode():
        out = torch.zeros(2)
    with pytest.raises(RuntimeError, match="inference"):
        impls.softmax(torch.zeros(2), out=out)
    assert out.tolist() == [0, 0]
