"""The Jacobian, whose output has one value per pair of elements, as two row kernels.

The first computes the probabilities `y`. The second treats each row of the Jacobian as a row of its
own, given `y`, its index `i`, and the element `y_i`.
"""

import numpy as np

from impls.backends.numba.launch.runner import get_runner
from impls.core import memory
from impls.core.dtypes import INT64
from impls.core.spec import Operand, OperandLayout, OpSpec
from impls.core.types import OpFunction


def compile_jacobian(spec: OpSpec) -> OpFunction:
    [axis], [out], ndim, working_dtype = spec.axes, spec.outputs, spec.ndim, spec.working_dtype
    per_element = [
        operand for operand in spec.inputs if operand.layout is OperandLayout.PER_ELEMENT
    ]
    parameters = [operand for operand in spec.inputs if operand not in per_element]
    out = out._replace(layout=OperandLayout.PER_ELEMENT)
    softmax_spec = spec._replace(
        inputs=(*per_element, *parameters), outputs=(out._replace(dtype=working_dtype),)
    )
    pair_inputs = (
        Operand("y", OperandLayout.PER_ELEMENT, working_dtype),
        Operand("y_i", OperandLayout.PER_ROW, working_dtype),
        Operand("i", OperandLayout.PER_ROW, INT64, broadcasts=True),
        *parameters,
    )
    pairs_spec = OpSpec(
        f"{spec.kernel_name}_pairs",
        ndim + 1,
        (ndim,),
        out.dtype,
        working_dtype,
        pair_inputs,
        (out,),
    )
    run_softmax = get_runner(softmax_spec.reset_positions()).run
    run_pairs = get_runner(pairs_spec.reset_positions()).run
    positions = [operand.position or 0 for operand in softmax_spec.inputs]
    to_input_order = (*range(axis), ndim - 1, *range(axis, ndim - 1))

    def align_parameter(parameter: np.ndarray | float) -> np.ndarray | float:
        if not isinstance(parameter, np.ndarray):
            return parameter
        return np.moveaxis(np.array(parameter, ndmin=ndim), axis, -1)[..., None]

    def compute_jacobian(*arguments: np.ndarray) -> np.ndarray:
        inputs = [arguments[position] for position in positions]
        shape = inputs[0].shape
        n = shape[axis]
        y = np.empty((*shape[:axis], *shape[axis + 1 :], n), working_dtype)
        run_softmax(*inputs, y.transpose(to_input_order))
        result = memory.allocate((*y.shape, n), out.dtype)
        repeated_y = np.ndarray(result.shape, y.dtype, y, 0, (*y.strides[:-1], 0, y.itemsize))
        aligned = map(align_parameter, inputs[len(per_element) :])
        return run_pairs(repeated_y, y, np.arange(n), *aligned, result)

    return compute_jacobian
