"""The JAX interfaces for defining primitives, which have no compatibility guarantee.

Every such name is imported here, so a JAX release that lacks one costs speed and a warning
instead of raising. Use the other members of this module only if `is_available()`.
"""

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, cast

import jax

from impls.backends.jax.rules import enable_x64_for

if TYPE_CHECKING:
    from jax.interpreters.mlir import ir

_import_error: ImportError | None = None
try:
    from jax.core import ShapedArray as ShapedArray
    from jax.extend.core import Primitive
    from jax.interpreters.ad import Zero as Zero
    from jax.interpreters.ad import is_undefined_primal as is_undefined_primal
    from jax.interpreters.ad import primitive_jvps, primitive_transposes
    from jax.interpreters.batching import fancy_primitive_batchers
    from jax.interpreters.mlir import LoweringRuleContext as LoweringRuleContext
    from jax.interpreters.mlir import (
        ShardingContext,
        SPMDAxisContext,
        register_lowering,
    )
    from jax.interpreters.mlir import lower_fun as lower_fun
except ImportError as error:
    _import_error = error

type Rule = Callable[..., Any]
"""A lowering, batching, JVP or transpose rule. JAX defines the signatures."""

_has_warned = False


def is_available() -> bool:
    """Return whether this JAX release has every interface that is imported above."""
    if _import_error is not None:
        _warn_once(_import_error)
    return _import_error is None


def _warn_once(error: Exception) -> None:
    global _has_warned
    if not _has_warned:
        _has_warned = True
        warnings.warn(
            f"impls is using slower jax.numpy code, as JAX {jax.__version__} lacks an interface "
            f"that its custom primitives need: {error!r}",
            stacklevel=2,
        )


def is_single_device(context: LoweringRuleContext) -> bool:
    """Return whether the program being lowered is for one device."""
    axis_context = context.module_context.axis_context
    return isinstance(axis_context, ShardingContext) and axis_context.num_devices == 1


def is_unpartitioned(context: LoweringRuleContext) -> bool:
    """Return whether the program is for one device, or `shard_map` maps all its mesh axes."""
    axis_context = context.module_context.axis_context
    if isinstance(axis_context, SPMDAxisContext):
        return axis_context.manual_axes >= set(axis_context.mesh.axis_names)
    return is_single_device(context)


def define_primitive(
    name: str,
    compute: Callable[..., Sequence[jax.Array]],
    abstract_eval: Callable[..., Sequence[ShapedArray]],
    *,
    batch: Rule,
    jvp: Rule | None = None,
    transpose: Rule | None = None,
    lower_for_cpu: Rule | None = None,
    can_lower_for_cpu: Callable[[LoweringRuleContext], bool] = is_single_device,
) -> Primitive:
    """Define a primitive with a list of results, which the traceable function `compute` gives.

    `batch` takes the operands and their batch axes, of which at least one is not None.
    `lower_for_cpu` replaces `compute` where `can_lower_for_cpu` holds, except under `jax.export`:
    an exported program may run without this package, and on more devices.
    """
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(compute)
    primitive.def_abstract_eval(abstract_eval)

    def batch_if_mapped(
        axis_data: object,
        operands: Sequence[jax.Array],
        axes: Sequence[int | None],
        /,
        **params: object,
    ) -> tuple[Sequence[jax.Array], Sequence[int | None]]:
        if any(axis is not None for axis in axes):
            return batch(operands, axes, **params)
        results = primitive.bind(*operands, **params)
        return results, [None] * len(results)

    def make_lowering(specialized: Rule | None) -> Rule:
        def lower_primitive(
            context: LoweringRuleContext, *operands: ir.Value, **params: object
        ) -> Sequence[ir.Value]:
            rule = specialized if specialized and can_specialize(context) else lower_fun(compute)
            with enable_x64_for(cast("Sequence[ShapedArray]", context.avals_in)):
                return rule(context, *operands, **params)

        return lower_primitive

    def can_specialize(context: LoweringRuleContext) -> bool:
        try:
            is_exported = context.module_context.lowering_parameters.for_export
            return not is_exported and can_lower_for_cpu(context)
        except AttributeError as error:
            _warn_once(error)
            return False

    fancy_primitive_batchers[primitive] = batch_if_mapped
    register_lowering(primitive, make_lowering(None))
    register_lowering(primitive, make_lowering(lower_for_cpu), platform="cpu")
    if jvp is not None:
        primitive_jvps[primitive] = jvp
    if transpose is not None:
        primitive_transposes[primitive] = transpose
    return primitive


def evaluate_eagerly() -> AbstractContextManager[None]:
    """Evaluate calls on concrete arrays at once, even inside a trace. Always available."""
    # The second is public API, but it also folds the constants of every function that it traces.
    return getattr(jax.core, "eval_context", jax.ensure_compile_time_eval)()
