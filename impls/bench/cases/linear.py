"""Cases for the linear functions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from ...testing import OpInput, linear
from ...testing.accuracy import get_dtype, get_ulp_threshold, to_float64
from ...testing.checks.linear_reference import LinearReference
from ...testing.inputs import IGNORE_INDEX
from .forward_backward import SUFFIX, DifferentiatedCase, make_row_cotangents

LOSS_OP, GRADIENT_OP, LOG_PROBS_OP, DIVERGENCE_OP = linear.FUNCTIONS
AUTODIFF_OPS = (
    "linear_log_probs_and_vjp",
    "linear_log_probs_and_vjp+entropy",
    "linear_kl_divergence_and_vjp",
)
"""No function returns their gradients, so they run only inside a framework."""
OPS = (
    *linear.FUNCTIONS,
    *(f"{GRADIENT_OP}+{variant}" for variant in ("softcap", "ignored", "frozen")),
    "linear_log_probs+entropy",
    *AUTODIFF_OPS,
)
_VARIANT_OPTIONS: dict[str, dict[str, object]] = {
    "softcap": {"softcap": 30.0},
    "ignored": {"ignore_index": IGNORE_INDEX},
    "entropy": {"return_entropy": True},
}
_IGNORED_FRACTION = 0.75


class LayerShape(NamedTuple):
    row_count: int
    feature_count: int
    class_count: int

    @property
    def wrt(self) -> tuple[str, ...]:
        """A layer with more classes than rows is a model's head, whose input needs a gradient."""
        return ("x", "w") if self.class_count > self.row_count else ("w",)


LAYER_SHAPES = (
    LayerShape(96000, 48, 10),
    LayerShape(57600, 784, 10),
    LayerShape(19200, 128, 200),
    LayerShape(19200, 384, 64),
    LayerShape(9600, 512, 1000),
    LayerShape(1024, 768, 50257),
)


def make_odd_layer_shapes(seed: int) -> list[LayerShape]:
    """Return `LAYER_SHAPES` with each length scaled by 0.7 to 1.3, and made odd."""
    rng = np.random.default_rng(seed)
    return [
        LayerShape(*(int(length * rng.uniform(0.7, 1.3)) | 1 for length in shape))
        for shape in LAYER_SHAPES
    ]


@dataclass(kw_only=True)
class LinearCase(DifferentiatedCase):
    """The arguments are x and w, and then the labels or a second layer of the same shape."""

    @property
    def function(self) -> str:
        """The forward function."""
        return super().function.removesuffix(SUFFIX).removesuffix("_and_grad")

    @property
    def class_count(self) -> int:
        return len(self.arguments[1])

    @property
    def multiply_add_count(self) -> int:
        """That of the products that the result needs: ignored rows and recomputation add none."""
        is_divergence = self.function == DIVERGENCE_OP
        row_count = len(self.x) if is_divergence else int((self.arguments[2] != IGNORE_INDEX).sum())
        return row_count * self.arguments[1].size * (1 + is_divergence + len(self.wrt))

    @property
    def bytes_moved(self) -> int:
        return 0

    @property
    def name(self) -> str:
        return f"{self.class_count} classes, {2e-9 * self.multiply_add_count:.3g} GFLOP"

    @cached_property
    def _expected(self) -> list[np.ndarray]:
        reference = LinearReference(self)
        gradients = dict(reference.iter_gradients(self.cotangents or [np.ones(())], self.wrt))
        return [to_float64(item.value) for item in (*reference.outputs, *gradients.values())]

    def check(self, result: object) -> tuple[float, bool]:
        outputs = cast(Sequence[np.ndarray], result)
        max_error = max(
            linear.compute_max_ulp_error(actual, expected, self.x.dtype)
            for actual, expected in zip(outputs, self._expected, strict=True)
        )
        return max_error, max_error < get_ulp_threshold(self.x.dtype)


def make_linear_case(op: str, shape: LayerShape, dtype: str = "float32") -> LinearCase:
    name, _, variant = op.partition("+")
    x, w, labels = linear.make_inputs(*shape, get_dtype(dtype))
    arguments, wrt = {"x": x, "w": w}, ("x",) if variant == "frozen" else shape.wrt
    if name.startswith(DIVERGENCE_OP):  # the second layer is the student
        other_x, other_w, _ = linear.make_inputs(*shape, get_dtype(dtype), seed=1)
        arguments |= {"other_x": other_x, "other_w": other_w}
        wrt = tuple(f"other_{operand}" for operand in wrt)
    else:
        arguments["target"] = labels
    if variant == "ignored":
        labels[np.random.default_rng(1).permutation(len(x)) < int(_IGNORED_FRACTION * len(x))] = (
            IGNORE_INDEX
        )
    call = op, tuple(arguments.values()), -1, {**_VARIANT_OPTIONS.get(variant, {})}, (*arguments,)
    cotangents = make_row_cotangents(OpInput(*call)) if name == LOG_PROBS_OP + SUFFIX else ()
    has_gradients = name not in (LOSS_OP, LOG_PROBS_OP, DIVERGENCE_OP)
    return LinearCase(*call, wrt=wrt if has_gradients else (), cotangents=cotangents)
