"""impls, its peers and the hardware limits, on the tensors of a `DeviceCase`.

No call waits for the device. Each library is imported when it is bound, so that one that is broken
fails only its own measurement.
"""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from itertools import cycle
from typing import TYPE_CHECKING, NamedTuple

import impls

from ...testing import OpInput, UnsupportedError
from ..cases.device import LINEAR_OP, LOSS_OP, OPS, SAMPLE_OP, TOP_P, DeviceCase, Tensors
from ..harness import names
from ..harness.device import count_input_sets
from ..harness.implementation import Implementation
from ..harness.packages import import_or_skip
from ..harness.results import Category
from ..harness.timing import Call
from . import jax_binding, torch_binding
from .backends import load_backend
from .linear import make_chunked_torch_loss
from .peers import jax as jax_peer

if TYPE_CHECKING:
    from torch import Tensor

JAX_NAMES = (names.ON_JAX_ARRAYS, "jax.nn")
"""These run on XLA's stream, which PyTorch's events do not observe."""

_DIFFERENTIATED_OPERAND_COUNTS = {LOSS_OP: 1, LINEAR_OP: 2}
_ROW_OPS = [op for op in OPS if op not in (SAMPLE_OP, LINEAR_OP)]

type _Function = Callable[..., object]
type _Forward = Callable[..., Tensor]


def _copy_inputs(case: DeviceCase) -> list[Tensors]:
    """Each implementation gets its own copies, because Liger overwrites the logits."""
    set_count = count_input_sets(case.device, sum(tensor.nbytes for tensor in case.tensors))
    return [tuple(tensor.clone() for tensor in case.tensors) for _ in range(set_count)]


def _bind_in_rotation(function: _Function, input_sets: Sequence[Sequence[object]]) -> Call:
    operands = cycle(input_sets)
    return lambda: function(*next(operands))


def _bind_directly(function: _Function, case: DeviceCase) -> Call:
    return _bind_in_rotation(function, _copy_inputs(case))


def _bind_with_autograd(forward: _Forward, case: DeviceCase) -> Call:
    """Add the backward pass if the op returns gradients."""
    import torch

    if not (leaf_count := _DIFFERENTIATED_OPERAND_COUNTS.get(case.op)):
        return _bind_directly(forward, case)

    def compute_loss_and_gradients(*operands: Tensor) -> Tensors:
        loss = forward(*operands)
        return loss, *torch.autograd.grad(loss, operands[:leaf_count])

    input_sets = _copy_inputs(case)
    for operands in input_sets:
        for leaf in operands[:leaf_count]:
            leaf.requires_grad_()
    return _bind_in_rotation(compute_loss_and_gradients, input_sets)


def _bind_impls(case: DeviceCase) -> Call:
    if case.device == "cuda":
        load_backend("triton")  # skips a commit that lacks it
    if case.op == LINEAR_OP:
        return _bind_with_autograd(impls.linear_cross_entropy, case)
    if case.op == SAMPLE_OP:
        return _bind_directly(partial(impls.sample, top_p=TOP_P), case)
    return _bind_directly(getattr(impls, case.op), case)


def _sample_by_sorting(x: Tensor, uniforms: Tensor) -> Tensor:
    """Draw in sorted order, which saves the scatter that most top-p samplers make."""
    import torch

    descending, indices = x.sort(descending=True)
    cumulative = descending.softmax(-1, dtype=torch.float32).cumsum(-1)
    last_rank = torch.searchsorted(cumulative, cumulative[:, -1:] * TOP_P)
    rank = torch.searchsorted(cumulative, uniforms[:, None] * cumulative.gather(1, last_rank))
    return indices.gather(1, rank)[:, 0]


def _bind_torch(case: DeviceCase, compiled: bool = False) -> Call:
    import torch

    cross_entropy = torch.nn.functional.cross_entropy
    forwards: dict[str, _Forward] = {
        "softmax": lambda x: torch.softmax(x, -1),
        "log_softmax": lambda x: torch.log_softmax(x, -1),
        "logsumexp": lambda x: torch.logsumexp(x, -1),
        "softmax_vjp": lambda y, g: torch._softmax_backward_data(g, y, -1, y.dtype),
        LOSS_OP: cross_entropy,
        SAMPLE_OP: _sample_by_sorting,
        LINEAR_OP: lambda x, w, labels: cross_entropy(x @ w.T, labels),
    }
    forward = forwards[case.op]
    return _bind_with_autograd(torch_binding.compile_static(forward) if compiled else forward, case)


def _bind_chunked_torch(case: DeviceCase) -> Call:
    return _bind_with_autograd(make_chunked_torch_loss(None), case)


def _bind_liger(case: DeviceCase) -> Call:
    if case.device != "cuda":
        raise UnsupportedError("needs a GPU")
    import_or_skip("liger_kernel")
    functional = import_module("liger_kernel.transformers.functional")
    forwards = {
        "softmax": functional.liger_softmax,
        LOSS_OP: functional.liger_cross_entropy,
        LINEAR_OP: functional.liger_fused_linear_cross_entropy,
    }
    return _bind_with_autograd(forwards[case.op], case)


def _bind_on_jax_arrays(function: _Function, case: DeviceCase) -> Call:
    jax, dtype = import_or_skip("jax"), case.x.dtype
    jax_binding.get_device("gpu" if case.device == "cuda" else "cpu")  # skips without CUDA support
    jitted = jax.jit(function)

    def call_with_x64(*operands: object) -> object:
        with jax_binding.enable_x64_for(dtype):
            return jitted(*operands)

    with jax_binding.enable_x64_for(dtype):
        input_sets = [
            [jax.dlpack.from_dlpack(t if t.is_floating_point() else t.int()) for t in operands]
            for operands in _copy_inputs(case)
        ]
    return _bind_in_rotation(call_with_x64 if dtype == "float64" else jitted, input_sets)


def _bind_jax_backend(case: DeviceCase) -> Call:
    import_or_skip("jax")
    return _bind_on_jax_arrays(getattr(impls.backend("jax"), case.op), case)


def _bind_jax_nn(case: DeviceCase) -> Call:
    function = jax_peer.make_functions(-1)[case.op]
    if case.op == LOSS_OP:
        function = import_or_skip("jax").value_and_grad(function)
    return _bind_on_jax_arrays(function, case)


def _multiply_matrices(x: Tensor, w: Tensor, labels: Tensor) -> Tensors:
    """Run the linear loss's three products, with the logits standing in for their gradient."""
    logits = x @ w.T
    return logits @ w, logits.T @ x


def _to_tensor(output: object) -> Tensor:
    import torch

    return output if isinstance(output, torch.Tensor) else torch.from_dlpack(output)


class _Entry(NamedTuple):
    category: Category
    ops: Sequence[str]
    bind_case: Callable[[DeviceCase], Call]


_ENTRIES = {
    names.ON_DEVICE: _Entry("variant", OPS, _bind_impls),
    names.ON_DEVICE_WITH_AUTOGRAD: _Entry(
        "variant", [LOSS_OP], lambda case: _bind_with_autograd(impls.cross_entropy, case)
    ),
    names.ON_JAX_ARRAYS: _Entry("variant", _ROW_OPS, _bind_jax_backend),
    "jax.nn": _Entry("peer", _ROW_OPS, _bind_jax_nn),
    "torch": _Entry("peer", OPS, _bind_torch),
    # Inductor calls the eager kernel for a long sort, so compiling the sampler gains nothing.
    "torch.compile": _Entry("peer", [*_ROW_OPS, LINEAR_OP], partial(_bind_torch, compiled=True)),
    "torch (chunked)": _Entry("peer", [LINEAR_OP], _bind_chunked_torch),
    "liger": _Entry("peer", ["softmax", LOSS_OP, LINEAR_OP], _bind_liger),
    "copy": _Entry(
        "limit", [*_ROW_OPS, SAMPLE_OP], partial(_bind_directly, lambda x, *_: x.clone())
    ),
    names.MATRIX_PRODUCTS: _Entry(
        "limit", [LINEAR_OP], partial(_bind_directly, _multiply_matrices)
    ),
}
NAMES = tuple(_ENTRIES)


def get_implementation(name: str) -> Implementation:
    category, ops, bind_case = _ENTRIES[name]

    def bind_device_case(case: OpInput) -> Call:
        assert isinstance(case, DeviceCase)
        return bind_case(case)

    # The check runs on the device, so outputs become tensors instead of NumPy arrays.
    return Implementation(name, category, bind_device_case, _to_tensor, ops=ops)
