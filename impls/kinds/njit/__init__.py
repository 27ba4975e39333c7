"""The adapter for calls inside a user's `@njit` function.

numba loads this through an entry point in every program that compiles anything, so it imports
little: `signatures` types a call and `lowering` emits it. The backend is imported only when a call
first runs, by `fallback`.
"""

from collections.abc import Sequence
from typing import override

from numba import types
from numba.core.typing import Signature
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from impls.core.schema import OpSchema
from impls.dispatch.selection import AUTO
from impls.dispatch.table import get_ops
from impls.kinds.njit import lowering, signatures
from impls.ops import OP_SCHEMAS


def register() -> None:
    """The `numba_extensions` entry point."""
    for schema in OP_SCHEMAS.values():
        if not schema.is_internal:
            _register_op(schema)


def _register_op(schema: OpSchema) -> None:
    class Template(AbstractTemplate):
        key = f"impls.{schema.name}"

        @override
        def generic(
            self, arguments: Sequence[types.Type], options: dict[str, types.Type]
        ) -> Signature:
            return signatures.infer_signature(schema, arguments, options)

    infer_global(getattr(get_ops(AUTO), schema.name), types.Function(Template))
    register_lowering = lower_builtin(Template.key, types.VarArg(types.Any))
    register_lowering(lambda *arguments: lowering.CallSite(schema, *arguments).emit())
