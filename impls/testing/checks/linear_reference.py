"""The outputs and gradients of a linear function in float64, from the reference of its logits."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from .. import reference
from ..accuracy import Expected, to_float64
from ..op_input import OpInput
from .gradients import MIN_SCALE, make_backward_input

_LAYERS = {"x": ("x", "w", "bias"), "other": ("other_x", "other_w", "other_bias")}
"""For each operand of logits, the parameters that it is computed from."""
_ROW_FUNCTIONS = {"linear_cross_entropy": "cross_entropy_and_grad"}


def _collect_outputs(case: OpInput) -> list[Expected]:
    """Join the blocks of each expected output."""
    outputs: dict[int, Expected] = {}
    for index, rows, block in case.iter_expected_blocks():
        if index not in outputs:
            shape = () if block.is_summed else (len(case.x), *block.value.shape[1:])
            outputs[index] = Expected(np.empty(shape), np.empty(shape))
        for array, part in zip(outputs[index][:2], block[:2], strict=True):
            np.atleast_1d(to_float64(array))[rows] = part
    return [outputs[index] for index in sorted(outputs)]


class LinearReference:
    """It stores all the logits. The features of `case` must be a matrix."""

    def __init__(self, case: OpInput) -> None:
        options = case.get_named_inputs()
        self._layers = {
            name: {item: to_float64(options.pop(item)) for item in items if item in options}
            for name, items in _LAYERS.items()
            if items[0] in options
        }
        softcap, operands, self._cap_derivatives = options.pop("softcap", None), {}, {}
        for name, layer in self._layers.items():
            x, w, *bias = layer.values()
            operands[name], self._cap_derivatives[name] = reference.cap_logits(
                x @ w.T + sum(bias), softcap
            )
        function = _ROW_FUNCTIONS.get(case.function, case.function.removeprefix("linear_"))
        self._reduction = "none"  # of a row function that lacks the option
        if function == "kl_divergence":
            self._reduction = options.pop("reduction", "mean")
        else:
            operands["target"] = options.pop("target")
        self._row_case = OpInput(
            function, tuple(operands.values()), -1, options, tuple(operands),
            uses_double_double=False,
        )  # fmt: skip
        self._divisor = len(case.x) if self._reduction == "mean" else 1
        self.outputs = _collect_outputs(self._row_case)
        """Without any gradients."""
        self._loss_gradient = self.outputs.pop() if function.endswith("_and_grad") else None
        if self._reduction != "none":
            self.outputs = [Expected(*(a.sum() / self._divisor for a in self.outputs[0][:2]))]

    def compute_logit_magnitude(self) -> float:
        """Return the largest sum of the magnitudes of one logit's terms."""
        layers = (map(abs, layer.values()) for layer in self._layers.values())
        return max(float((x @ w.T + sum(bias)).max()) for x, w, *bias in layers)

    def iter_gradients(
        self, cotangents: Sequence[np.ndarray], wrt: Collection[str]
    ) -> Iterator[tuple[str, Expected]]:
        """Yield the name and gradient of each argument in `wrt`, given one cotangent per output."""
        names = [name for name, layer in self._layers.items() if layer.keys() & wrt]
        if not names:
            return
        if self._loss_gradient is None:
            cotangents = [to_float64(cotangent) / self._divisor for cotangent in cotangents]
            gradients = _collect_outputs(make_backward_input(self._row_case, (), cotangents, names))
        else:
            factors, (value, scale, *_) = to_float64(cotangents[0]), self._loss_gradient
            factors = factors.reshape(-1, 1)
            gradients = [Expected(value * factors, scale * abs(factors) + MIN_SCALE)]
        for name, (value, scale, *_) in zip(names, gradients, strict=True):
            (x_name, w_name, bias_name), layer = _LAYERS[name], self._layers[name]
            x, w, grad = (
                layer[x_name],
                layer[w_name],
                to_float64(value * self._cap_derivatives[name]),
            )
            if x_name in wrt:
                yield x_name, Expected(grad @ w, scale @ abs(w))
            if w_name in wrt:
                yield w_name, Expected(grad.T @ x, scale.T @ abs(x))
            if bias_name in wrt and bias_name in layer:
                yield bias_name, Expected(grad.sum(0), scale.sum(0))
