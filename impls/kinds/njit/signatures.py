"""Type inference for `@njit` calls: which calls compile, and the types of their results."""

import inspect
from collections.abc import Sequence

from numba import from_dtype, types
from numba.core.errors import TypingError
from numba.core.typing import Signature
from numba.np.numpy_support import as_dtype

from impls.core.parameters import Axis, Logits, Mask, Out, OutputGradient, Temperature
from impls.core.schema import OpSchema, Parameter
from impls.core.spec import OperandLayout
from impls.core.types import ShapeDtype
from impls.dispatch.selection import AUTO
from impls.dispatch.table import get_ops

SUPPORTED_OPS = ("softmax", "log_softmax", "logsumexp", "softmax_vjp", "log_softmax_vjp")


def infer_signature(
    schema: OpSchema, arguments: Sequence[types.Type], options: dict[str, types.Type]
) -> Signature:
    """Return the numba signature of a call, or raise a `TypingError` that names the argument."""
    try:
        if schema.name not in SUPPORTED_OPS:
            raise TypeError(f"it is not among those that compile: {', '.join(SUPPORTED_OPS)}")
        public_signature = inspect.signature(getattr(get_ops(AUTO), schema.name))
        bound = public_signature.bind(*arguments, **options).arguments
        parameters = public_signature.parameters.values()
        argument_types = [bound.get(p.name, types.Omitted(p.default)) for p in parameters]
        for parameter, argument_type in zip(schema.parameters, argument_types, strict=True):
            _check_argument_type(parameter, argument_type)
        result_type = _infer_result_type(schema, argument_types)
    except TypeError as error:
        raise TypingError(f"impls.{schema.name} in @njit: {error}") from None
    # numba cannot bind keyword-only parameters.
    positional = inspect.Signature([p.replace(kind=p.POSITIONAL_OR_KEYWORD) for p in parameters])
    return Signature(result_type, tuple(map(types.unliteral, argument_types)), None, positional)


def _check_argument_type(parameter: Parameter, actual: types.Type) -> None:
    if isinstance(actual, types.Omitted):
        return
    is_none = isinstance(actual, types.NoneType)
    dtype = actual.dtype if is_array_type(actual) and actual.ndim else None
    is_float = dtype in (types.float32, types.float64)
    rules = {
        Logits: ("a float32 or float64 array", is_float),
        OutputGradient: ("a float32 or float64 array", is_float),
        Mask: ("a boolean array or None", is_none or dtype == types.boolean),
        Out: ("a writable float array or None", is_none or (is_float and actual.mutable)),
        Axis: ("an integer or None", is_none or isinstance(actual, types.Integer)),
        Temperature: ("a real number", isinstance(actual, types.Integer | types.Float)),
    }
    if type(parameter) not in rules:
        raise TypeError(f"{parameter.name} is not supported")
    expected, is_valid = rules[type(parameter)]
    if not is_valid:
        raise TypeError(f"{parameter.name} must be {expected}, not {actual}")


def _infer_result_type(schema: OpSchema, argument_types: Sequence[types.Type]) -> types.Type:
    spec, x = schema.infer_spec([*map(_make_example, argument_types)]), argument_types[0]
    [output], dtype = spec.outputs, from_dtype(spec.dtype)
    if output.position is not None:
        return argument_types[output.position]
    if output.layout is OperandLayout.PER_ELEMENT:
        return types.Array(dtype, x.ndim, "F" if x.layout == "F" else "C")
    ndim = x.ndim - len(spec.axes)
    return types.Array(dtype, ndim, "C") if ndim else dtype


def is_array_type(numba_type: types.Type) -> bool:
    return isinstance(numba_type, types.Array)


def _make_example(argument_type: types.Type) -> object:
    """Return a value that gives the same result type as any argument of `argument_type`."""
    if is_array_type(argument_type):
        return ShapeDtype((1,) * argument_type.ndim, as_dtype(argument_type.dtype))
    if isinstance(argument_type, types.Omitted):
        return argument_type.value
    return None if isinstance(argument_type, types.NoneType) else 0
