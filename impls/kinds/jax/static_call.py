"""`StaticCall`: the part of a call that JAX does not trace, for `jit` caches and primitives."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import jax

from impls.backends.jax.rules import enable_x64_for
from impls.core.parameters import Option
from impls.core.schema import OpSchema
from impls.core.spec import OpSpec
from impls.core.types import Arguments, Array, OpFunction, Results, pack_results
from impls.ops import OP_SCHEMAS


class StaticCall(NamedTuple):
    op_name: str
    options: tuple[Any, ...]
    """The arguments, with None for each traced one."""
    positions: tuple[int, ...]
    """Those of the traced arguments."""

    @classmethod
    def from_arguments(
        cls, op_name: str, arguments: Arguments, positions: tuple[int, ...]
    ) -> StaticCall:
        options = [None if i in positions else value for i, value in enumerate(arguments)]
        return cls(op_name, tuple(options), positions)

    @property
    def schema(self) -> OpSchema:
        return OP_SCHEMAS[self.op_name]

    def merge_arguments(self, arrays: Sequence[Array]) -> list[Any]:
        traced = dict(zip(self.positions, arrays, strict=True))
        return [traced.get(position, value) for position, value in enumerate(self.options)]

    def infer_spec(self, arrays: Sequence[Array]) -> OpSpec:
        spec = self.schema.infer_spec(self.merge_arguments(arrays))
        with enable_x64_for(arrays):  # indices have JAX's default integer dtype
            outputs = [
                output._replace(dtype=jax.dtypes.canonicalize_dtype(output.dtype))
                for output in spec.outputs
            ]
        return spec._replace(outputs=tuple(outputs), framework="jax")


def compile_by_static_call(
    spec: OpSpec, get_jitted: Callable[[StaticCall], Callable[..., Sequence[Array]]]
) -> OpFunction:
    """Return a function that splits its arguments, and passes the traced ones to a jitted one."""
    parameters = OP_SCHEMAS[spec.op_name].parameters
    positions = sorted(item.position for item in spec.inputs if item.position is not None)
    # Derivative rules pass these on to ops, which take no tracer for them.
    traced = tuple(i for i in positions if not isinstance(parameters[i], Option))

    def split_and_run(*arguments: object) -> Results:
        options, arrays = list(arguments), []
        for position in traced:
            arrays.append(options[position])
            options[position] = None
        return pack_results(get_function(*options)(*arrays))

    @lru_cache(maxsize=16)
    def get_function(*options: object) -> Callable[..., Sequence[Array]]:
        return get_jitted(StaticCall(spec.op_name, options, traced))

    return split_and_run
