"""Compare the outputs and gradients of a linear function with the reference."""

from collections.abc import Iterator

import numpy as np

from ..accuracy import Expected, to_float64
from ..op_input import OpInput
from .execution import Response
from .linear_reference import LinearReference
from .tolerance import Block, Conditioning, compute_error_ratios, compute_gain

_OUTPUT_NAMES = {
    "linear_log_probs": ("the log-probability", "the entropy"),
    "linear_kl_divergence": ("the divergence",),
}


def iter_linear_blocks(case: OpInput, response: Response) -> Iterator[Block]:
    """Raise ValueError if the number of outputs or a shape is wrong."""
    reference, outputs = LinearReference(case), response.outputs
    names = _OUTPUT_NAMES.get(case.function, ("the loss",))
    references = dict(zip(names, reference.outputs, strict=False))
    if case.function.endswith("_and_grad"):
        gradients = dict(reference.iter_gradients([np.ones(())], ("x", "w", "bias")))
        if len(outputs) == 4 and "bias" not in gradients:  # the gradient of a bias of zeros
            outputs = outputs[:3]
    else:
        gradients = dict(reference.iter_gradients(response.cotangents, response.gradients))
        outputs = [*outputs, *(response.gradients[name] for name in gradients)]
    references |= {f"the gradient of {name}": gradient for name, gradient in gradients.items()}
    if len(outputs) != len(references):
        raise ValueError(f"expected {len(references)} output(s), got {len(outputs)}")
    magnitude = reference.compute_logit_magnitude() * compute_gain(case)
    is_sum, row_count = case.options.get("reduction") == "sum", len(case.x)
    for (name, expected), actual in zip(references.items(), outputs, strict=True):
        if actual.shape != expected.value.shape:
            raise ValueError(f"{name} has shape {actual.shape}, not {expected.value.shape}")
        value, scale, actual = np.atleast_1d(to_float64(expected.value), expected.scale, actual)
        if name in ("the entropy", "the divergence"):  # the textbook formulas' error is absolute
            scale = np.maximum(scale, row_count if is_sum else 1)
        is_logarithm = name in ("the loss", "the log-probability") and not is_sum
        conditioning = Conditioning(
            sum(case.arguments[1].shape), magnitude, 1 if is_logarithm else np.inf, row_count
        )
        ratios = compute_error_ratios(actual, Expected(value, scale), case.x.dtype, conditioning)
        yield Block(name, slice(None), value, actual, ratios)
