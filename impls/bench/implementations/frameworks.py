"""impls on PyTorch tensors and JAX arrays, called and differentiated as the peers there are."""

from collections.abc import Callable
from functools import partial
from typing import Any

import impls

from ...testing import OpInput, UnsupportedError, get_case
from ..harness.implementation import Implementation
from ..harness.names import ON_JAX_ARRAYS, ON_TENSORS, UNDER_JAX_JIT, UNDER_TORCH_COMPILE
from ..harness.timing import Call
from . import jax_binding, torch_binding
from .signatures import require_options


def _get_forward(case: OpInput) -> Callable[..., Any]:
    """Return the top-level forward function. Gradients come from the framework's autodiff."""
    # asv measures old commits too, which may lack the function or an option.
    function = require_options(getattr(impls, case.function.removesuffix("_and_grad"), None), case)
    return function if case.axis == case.default_axis else partial(function, axis=case.axis)


def wrap_on_tensors(compiled: bool = False) -> Implementation:
    def bind_case(case: OpInput) -> Call:
        def bind_forward(*arguments: object, **options: object) -> Call:
            return partial(_get_forward(case), *arguments, **options)

        return torch_binding.bind_on_tensors(bind_forward, case, compiled=compiled)

    name = UNDER_TORCH_COMPILE if compiled else ON_TENSORS
    return Implementation(name, "variant", bind_case, torch_binding.to_numpy)


def wrap_under_jit() -> Implementation:
    def bind_case(case: OpInput) -> Call:
        return jax_binding.bind_jitted(_get_forward(case), case)

    return Implementation(UNDER_JAX_JIT, "variant", bind_case)


def wrap_jax_backend() -> Implementation:
    """Wrap the jax backend on JAX arrays, so that no conversion is timed."""

    def bind_case(case: OpInput) -> Call:
        if case.options:
            raise UnsupportedError("is timed only on calls without options")
        function = getattr(impls.backend("jax"), case.function)
        if type(size := case.arguments[-1]) is int:
            function = partial(function, **{case.argument_names[-1]: size}, axis=case.axis)
            return jax_binding.bind_on_device(function, case, case.arguments[:-1])
        return jax_binding.bind_on_device(partial(function, axis=case.axis), case)

    return Implementation(ON_JAX_ARRAYS, "variant", bind_case)


def wrap_jax_grad() -> Implementation:
    """Wrap autodiff of the jax backend's loss, to compare with its analytic gradient."""

    def bind_case(case: OpInput) -> Call:
        import jax

        loss_name = get_case(case.function).gradient_of
        if case.options or not loss_name:
            raise UnsupportedError("is timed only on gradients without options")
        loss = partial(getattr(impls.backend("jax"), loss_name), axis=case.axis)
        return jax_binding.bind_on_device(jax.jit(jax.value_and_grad(loss)), case)

    return Implementation("jit(jax.grad)", "variant", bind_case)
