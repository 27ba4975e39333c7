"""The checks that run on every call: shapes always, and values where they can be read."""

import numpy as np

from impls.core.libraries import is_jax_array, is_tracer
from impls.core.parameters import Logits
from impls.core.schema import Parameter
from impls.core.spec import CallShapes, OpSpec
from impls.core.types import Arguments, Handler, OpFunction, Results
from impls.dispatch.adapter import ArgumentTypes
from impls.ops import OP_SCHEMAS


def can_read_values(value_type: type) -> bool:
    """Return False for tracers, tensors and lazy arrays, for which a bad value gives NaN."""
    if is_jax_array(value_type):
        return not is_tracer(value_type)
    return issubclass(value_type, np.ndarray | int | float)


def validate_before(run: OpFunction, spec: OpSpec, types: ArgumentTypes) -> Handler:
    """Return a handler that validates arguments of `types`, and calls `run` on the clamped ones."""
    parameters = OP_SCHEMAS[spec.op_name].parameters
    operands = [
        (operand.position, parameters[operand.position], operand)
        for operand in (*spec.inputs, *spec.outputs)
        if operand.position is not None
    ]
    shape_checks = [
        (position, parameter.check_shape, operand)
        for position, parameter, operand in operands
        if operand.is_array and type(parameter).check_shape is not Logits.check_shape
    ]
    value_checks = [
        (position, parameter.check_values, operand)
        for position, parameter, operand in operands
        if can_read_values(types[position])
        and type(parameter).check_values is not Parameter.check_values
    ]
    may_expand = types[0] is np.ndarray and any(operand.expands_logits for operand in spec.inputs)
    if not shape_checks and not value_checks:
        return lambda arguments: run(*arguments)

    def validate_and_run(arguments: Arguments) -> Results:
        shapes, validated = CallShapes(spec, arguments), list(arguments)
        for position, check_shape, operand in shape_checks:
            check_shape(arguments[position].shape, operand, shapes)
        for position, check_values, operand in value_checks:
            validated[position] = check_values(arguments[position], operand, shapes)
        if may_expand and arguments[0].shape != shapes.shape:
            validated[0] = np.broadcast_to(arguments[0], shapes.shape)
        return run(*validated)

    return validate_and_run
