"""The implementations of the linear functions. A call returns the outputs, then the gradients."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

import impls

from ...testing import OpInput, UnsupportedError
from ...testing.checks.calling import flatten_outputs
from ..cases.linear import DIVERGENCE_OP, GRADIENT_OP, LOSS_OP, LinearCase
from ..harness.implementation import Implementation
from ..harness.names import TORCH_CHUNKED
from ..harness.packages import import_or_skip
from ..harness.results import Category
from ..harness.timing import Call
from . import frameworks, jax_binding, torch_binding
from .backends import MAX_PYTHON_ELEMENTS, load_backend, skip_large_python_case
from .peers import jax as jax_peer
from .peers import torch as torch_peer
from .signatures import require_options

if TYPE_CHECKING:
    from torch import Tensor


def _make_implementation(
    name: str,
    category: Category,
    bind_case: Callable[[LinearCase], Call],
    convert_output: Callable[[Any], np.ndarray] = np.asarray,
) -> Implementation:
    def bind_linear_case(case: OpInput) -> Call:
        assert isinstance(case, LinearCase)
        return bind_case(case)

    return Implementation(name, category, bind_linear_case, convert_output)


def _get_row_function_name(case: LinearCase) -> str:
    return case.function.removeprefix("linear_")


def _compute_unfused(
    row_function: Callable[..., Any], is_divergence: bool, *operands: Any, **options: Any
) -> Any:
    """Store the logits. The operands may be arrays of any library."""
    x, w, *others = operands
    if is_divergence:
        return row_function(x @ w.T, others[0] @ others[1].T, **options).mean()
    return row_function(x @ w.T, *others, **options)


def _make_unfused(case: LinearCase, row_function: Callable[..., Any]) -> Callable[..., Any]:
    return partial(_compute_unfused, row_function, case.function == DIVERGENCE_OP)


def wrap_backend(name: str) -> Implementation:
    def bind_case(case: LinearCase) -> Call:
        skip_large_python_case(name, case.multiply_add_count, 10 * MAX_PYTHON_ELEMENTS)
        function_name, options = case.function, case.options
        if function_name == LOSS_OP:
            function_name, options = GRADIENT_OP, options | {"wrt": case.wrt}
        # asv measures old commits too, which may lack the function or an option.
        function = require_options(getattr(load_backend(name), function_name, None), case)
        return lambda: tuple(flatten_outputs(function(*case.arguments, **options)))

    return _make_implementation(name, "backend", bind_case)


def _bind_unfused(case: LinearCase) -> Call:
    """Store the logits, and alternate between BLAS's thread pool and numba's."""
    if not case.wrt:
        forward = _make_unfused(case, getattr(impls, _get_row_function_name(case)))
        return lambda: tuple(flatten_outputs(forward(*case.arguments, **case.options)))
    x, w, labels = case.arguments

    def compute_outputs() -> tuple[np.ndarray, ...]:
        logits = x @ w.T
        loss, grad_logits = impls.cross_entropy_and_grad(logits, labels, out=logits, **case.options)
        return loss, *(grad_logits @ w if name == "x" else grad_logits.T @ x for name in case.wrt)

    return compute_outputs


def make_numba_baselines() -> list[Implementation]:
    """Return the unfused function and the FMA roofline, to compare with the numba backend."""
    from .fma_peak import bind_fma_loop

    return [
        _make_implementation("BLAS and our loss", "variant", _bind_unfused),
        _make_implementation("FMA peak", "limit", bind_fma_loop),
    ]


def make_chunked_torch_loss(rows_per_chunk: int | None) -> Callable[..., Tensor]:
    """Return PyTorch's chunked path. Without `options`, its function stores all the logits."""
    nn = import_or_skip("torch").nn
    if not hasattr(nn, "LinearCrossEntropyOptions"):
        raise UnsupportedError(f"has no chunked {LOSS_OP}")
    options = nn.LinearCrossEntropyOptions(
        batch_chunk_size=rows_per_chunk, chunking_method=None if rows_per_chunk else "auto"
    )
    return partial(nn.functional.linear_cross_entropy, options=options)


def _require_torch_loss(
    loss: Callable[..., Tensor] | None, case: LinearCase
) -> Callable[..., Tensor]:
    """`loss` is a form of PyTorch's own linear loss, which is its only linear function."""
    return require_options(loss if case.function == LOSS_OP else None, case)


def _select_chunked_loss(rows_per_chunk: int | None, case: LinearCase) -> Callable[..., Tensor]:
    return _require_torch_loss(make_chunked_torch_loss(rows_per_chunk), case)


def _make_unfused_torch_function(case: LinearCase) -> Callable[..., Tensor]:
    bind = torch_peer.make_binders(case)[_get_row_function_name(case)]
    return _make_unfused(case, lambda *operands, **options: bind(*operands, **options)())


def _select_eager_function(case: LinearCase) -> Callable[..., Tensor]:
    if case.function != LOSS_OP or "softcap" in case.options:
        return _make_unfused_torch_function(case)
    return _require_torch_loss(getattr(import_or_skip("torch").nn.functional, LOSS_OP, None), case)


def _drop_ignored_rows(
    loss: Callable[..., Tensor], x: Tensor, w: Tensor, labels: Tensor, ignore_index: int
) -> Tensor:
    """PyTorch's loss would multiply the ignored rows too."""
    is_kept = labels != ignore_index
    return loss(x[is_kept], w, labels[is_kept])


def _wrap_torch_peer(
    name: str, select: Callable[[LinearCase], Callable[..., Tensor]], compiled: bool = False
) -> Implementation:
    def bind_case(case: LinearCase) -> Call:
        function = select(case)
        if "ignore_index" in case.options and not compiled:  # a static graph has fixed shapes
            function = partial(_drop_ignored_rows, function)
        return torch_binding.bind_on_tensors(partial(partial, function), case, compiled)

    return _make_implementation(name, "peer", bind_case, torch_binding.to_numpy)


def _bind_jax_peer(case: LinearCase) -> Call:
    row_function = jax_peer.make_functions(-1)[_get_row_function_name(case)]
    return jax_binding.bind_jitted(_make_unfused(case, row_function), case)


def make_framework_implementations(framework: str) -> list[Implementation]:
    """Return impls and its peers on the arrays of `framework`, "torch" or "jax"."""
    if framework == "jax":
        return [frameworks.wrap_under_jit(), _make_implementation("jax.nn", "peer", _bind_jax_peer)]
    return [
        frameworks.wrap_on_tensors(),
        frameworks.wrap_on_tensors(compiled=True),
        _wrap_torch_peer("torch", _select_eager_function),
        _wrap_torch_peer("torch.compile", _make_unfused_torch_function, compiled=True),
        *(
            _wrap_torch_peer(name, partial(_select_chunked_loss, rows_per_chunk))
            for name, rows_per_chunk in TORCH_CHUNKED.items()
        ),
    ]
