"""`scipy.special`, with NumPy code for the options that it lacks."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ....testing import OpInput
from ...harness.packages import import_or_skip
from ...harness.timing import Call
from ..signatures import get_options_without_out, select_function
from .inputs import get_input_converter, reject_bfloat16
from .sampler import bind_sample


def bind_case(case: OpInput) -> Call:
    import_or_skip("scipy")
    from scipy import special

    reject_bfloat16(case)
    axis = case.axis

    def bind_softmax(
        x: np.ndarray, where: np.ndarray | None = None, temperature: float | None = None
    ) -> Call:
        if where is not None:
            return lambda: special.softmax(np.where(where, x, -np.inf), axis)
        if temperature is not None:
            return lambda: special.softmax(x / temperature, axis)
        if case.original_input is not None:
            original_input, convert = case.original_input, get_input_converter(case)
            return lambda: special.softmax(convert(original_input), axis)
        return partial(special.softmax, x, axis)

    def jacobian(x: np.ndarray) -> np.ndarray:
        y = special.softmax(x, axis)
        y = y if axis == -1 else np.moveaxis(y, axis or 0, -1)
        return y[..., None] * (np.eye(y.shape[-1], dtype=y.dtype) - y[..., None, :])

    binders: dict[str, Callable[..., Call]] = {
        "softmax": bind_softmax,
        "log_softmax": lambda x: partial(special.log_softmax, x, axis),
        "logsumexp": lambda x, b=None, keepdims=False: partial(
            special.logsumexp, x, axis, b, keepdims
        ),
        "jacobian": lambda x: partial(jacobian, x),
        "sample": partial(bind_sample, axis or 0),
    }
    return select_function(binders, case)(*case.arguments, **get_options_without_out(case))
