"""The reference backward pass of each differentiable function, in float64."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from .. import reference, segments
from ..accuracy import Expected, to_float64
from ..cases import Case
from ..op_input import OpInput

DIFFERENTIATED_ARGUMENTS = ("x", "other", "w", "bias", "other_x", "other_w", "other_bias")
DIFFERENTIABLE_FUNCTIONS = (
    "softmax",
    "log_softmax",
    "logsumexp",
    "naive_softmax",
    "cross_entropy",
    "linear_cross_entropy",
    "entropy",
    "kl_divergence",
    "top_log_probs",
    "log_probs",
    "linear_log_probs",
    "linear_kl_divergence",
    *segments.FUNCTIONS,
)
MIN_SCALE = 1e-26
"""A flushed float32 probability times a large cotangent must stay within the tolerance."""

type _Terms = tuple[np.ndarray, np.ndarray]
"""A gradient, and the sum of the magnitudes of the terms that each of its elements adds."""


def _sum_rows(terms: np.ndarray) -> np.ndarray:
    return terms.sum(-1, keepdims=True)


def _compute_log_probs(x: np.ndarray, **options: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the probabilities and their logarithms, which are 0 for masked elements."""
    log_y = reference.log_softmax(x, options.get("temperature", 1), options.get("where")).value
    return np.exp(to_float64(log_y)), np.where(log_y == -np.inf, 0, log_y)


def _differentiate_expectation(p: np.ndarray, g: np.ndarray, abs_g: np.ndarray) -> _Terms:
    """Return the gradient of `sum(p * g)` for constant `g`."""
    return p * (g - _sum_rows(p * g)), p * (abs_g + _sum_rows(p * abs_g))


def _differentiate_entropy(p: np.ndarray, log_p: np.ndarray) -> _Terms:
    return _differentiate_expectation(p, -log_p, 1 - log_p)


def _add_terms(first: _Terms, second: _Terms) -> _Terms:
    return first[0] + second[0], first[1] + second[1]


def _compute_gradients(
    function: str,
    names: Collection[str],
    x: np.ndarray,
    g: np.ndarray | None = None,
    row_g: np.ndarray | None = None,
    entropy_g: np.ndarray | None = None,
    softcap: float | None = None,
    return_entropy: bool = False,
    **options: Any,
) -> tuple[Expected, ...]:
    """`g` is the cotangent of an output of the shape of `x`, and `row_g` that of one per row.

    `entropy_g` is that of the entropy that `log_probs` returns. `names` selects the gradients.
    """
    capped, cap_derivative = reference.cap_logits(x, softcap, options.get("where"))
    x = to_float64(capped)
    if "b" in options:
        x = x + np.log(options["b"])
    p, log_p = _compute_log_probs(x, **options)
    row_g = np.zeros((len(x), 1)) if row_g is None else row_g[:, None]
    temperature, gradients = options.get("temperature", 1), list[_Terms]()
    if function == "log_probs":
        options, row_g = options | {"reduction": "none"}, -row_g
    if function in ("cross_entropy", "log_probs"):
        expected = reference.cross_entropy_and_grad(x, **options)[1]
        gradients.append((to_float64(expected.value) * temperature, expected.scale * temperature))
    elif function == "entropy":
        gradients.append(_differentiate_entropy(p, log_p))
    elif function == "kl_divergence":
        q, log_q = _compute_log_probs(options["other"], **options)
        gradients += [
            _differentiate_expectation(p, log_p - log_q, 1 - log_p - log_q),
            (q - p, q + p),
        ]
    else:  # logsumexp, which the normalizers can also return
        gradients.append((p, p))
    gradients = [(value * row_g, scale * abs(row_g)) for value, scale in gradients]
    if entropy_g is not None:
        entropy_g = np.where(options["target"] == options.get("ignore_index"), 0, entropy_g)[
            :, None
        ]
        value, scale = _differentiate_entropy(p, log_p)
        gradients = [_add_terms(gradients[0], (value * entropy_g, scale * abs(entropy_g)))]
    if g is not None:
        if function in ("softmax", "naive_softmax"):
            value, scale = _differentiate_expectation(p, g, abs(g))
        else:
            value, scale = g - p * _sum_rows(g), abs(g) + p * _sum_rows(abs(g))
        gradients = [_add_terms(gradients[0], (value, scale))]
    # Autodiff through the shift adds the rounding error of the whole row to its maximum.
    probabilities = {"x": p, "other": q} if function == "kl_divergence" else {"x": p}
    return tuple(
        Expected(
            value * cap_derivative / temperature,
            (scale + (y == y.max(-1, keepdims=True)) * _sum_rows(scale)) / temperature + MIN_SCALE,
            8 - 2 * np.log(y),
        )
        for (value, scale), (name, y) in zip(gradients, probabilities.items(), strict=True)
        if name in names
    )


def _compute_segment_gradient(function: str, g: np.ndarray, **arguments: Any) -> Expected:
    """Each row is one segment. The cotangent of its logsumexp is repeated in `g`."""
    arguments |= {"row_g": g[:, 0]} if function == "segment_logsumexp" else {"g": g}
    return _compute_gradients(function.removeprefix("segment_"), ["x"], **arguments)[0]


@dataclass(kw_only=True)
class _BackwardInput(OpInput):
    """The forward call's arguments and the cotangents. Its outputs are the gradients in `wrt`."""

    wrt: Collection[str]

    @property
    def case(self) -> Case:
        compute_gradients = (
            segments.make_elementwise_reference(partial(_compute_segment_gradient, self.function))
            if self.has_segments
            else partial(_compute_gradients, self.function, self.wrt)
        )
        return replace(super().case, reference=compute_gradients, write_count=len(self.wrt))


def make_backward_input(
    case: OpInput,
    outputs: Sequence[np.ndarray],
    cotangents: Sequence[np.ndarray],
    wrt: Collection[str],
) -> OpInput:
    """`outputs` are the forward results. Only `top_log_probs` needs them, for its indices."""
    assert case.axis is not None
    batch_shape, added = np.moveaxis(case.x, case.axis, -1).shape[:-1], {}
    for cotangent in map(to_float64, cotangents):
        if case.function == "top_log_probs":
            added["g"] = np.zeros(case.x.shape)
            np.put_along_axis(added["g"], outputs[1].astype(np.intp), cotangent, case.axis)
        elif case.function == "segment_logsumexp":
            added["g"] = cotangent.take(case.arguments[1], case.axis)
        elif case.function.endswith("softmax") and not added:
            added["g"] = cotangent
        else:
            per_row = cotangent.reshape(batch_shape) if cotangent.ndim else cotangent
            name = "entropy_g" if "row_g" in added else "row_g"
            added[name] = np.broadcast_to(per_row, batch_shape)
    arguments, names = (*case.arguments, *added.values()), (*case.argument_names, *added)
    return _BackwardInput(
        case.op, arguments, case.axis, case.options, names, uses_double_double=False, wrt=wrt
    )
