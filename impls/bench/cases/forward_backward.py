"""A function's forward and backward pass as one case, for frameworks with autodiff."""

from dataclasses import dataclass
from typing import cast

import numpy as np

from ...testing import OpInput, make_op_input
from ...testing.cases import Case
from ...testing.checks.gradients import make_backward_input

SUFFIX = "_and_vjp"
SOFTMAX_OP = f"softmax{SUFFIX}"
_FORWARD_OPS_AND_WRT = {
    SOFTMAX_OP: ("softmax", ("x",)),
    "entropy_and_vjp": ("entropy", ("x",)),
    "kl_divergence_and_vjp": ("kl_divergence", ("other",)),  # a student's logits
    "kl_divergence_and_vjp+both": ("kl_divergence", ("x", "other")),
    "log_probs_and_vjp": ("log_probs", ("x",)),
    "log_probs_and_vjp+entropy": ("log_probs+entropy", ("x",)),
}
OPS = tuple(_FORWARD_OPS_AND_WRT)


@dataclass(kw_only=True)
class DifferentiatedCase(OpInput):
    """The result is one tuple: the outputs, and then the gradients of the arguments in `wrt`."""

    wrt: tuple[str, ...]
    cotangents: tuple[np.ndarray, ...]
    """One for each output. Empty for a scalar loss."""

    @property
    def wrt_positions(self) -> list[int]:
        return [self.argument_names.index(name) for name in self.wrt]


@dataclass(kw_only=True)
class ForwardBackwardCase(DifferentiatedCase):
    """A function of logits."""

    forward: OpInput
    backward: OpInput

    @property
    def function(self) -> str:
        return self.forward.function

    @property
    def case(self) -> Case:
        return self.forward.case

    @property
    def bytes_moved(self) -> int:
        return self.forward.bytes_moved + self.backward.bytes_moved

    def compute_row_errors(self, result: object) -> np.ndarray:
        arrays, output_count = cast(tuple[np.ndarray, ...], result), len(self.cotangents)
        return np.maximum(
            self.forward.compute_row_errors(arrays[:output_count]),
            self.backward.compute_row_errors(arrays[output_count:]),
        )


def make_row_cotangents(forward: OpInput) -> tuple[np.ndarray, ...]:
    """Return a random cotangent for each per-row output of `forward`."""
    shape = np.moveaxis(forward.x, forward.axis or 0, -1).shape[:-1]
    rng, output_count = np.random.default_rng(2), 2 if "return_entropy" in forward.options else 1
    return tuple(rng.standard_normal(shape).astype(forward.x.dtype) for _ in range(output_count))


def make_forward_backward_case(
    op: str, x: np.ndarray, axis: int | None = -1
) -> ForwardBackwardCase:
    forward_op, wrt = _FORWARD_OPS_AND_WRT[op]
    forward = make_op_input(forward_op, x, axis)
    if op != SOFTMAX_OP:
        return add_backward_pass(op, forward, make_row_cotangents(forward), wrt)
    backward = make_op_input("softmax_vjp", x, axis)
    return add_backward_pass(op, forward, backward.arguments[1:], wrt, backward)


def add_backward_pass(
    op: str,
    forward: OpInput,
    cotangents: tuple[np.ndarray, ...],
    wrt: tuple[str, ...],
    backward: OpInput | None = None,
) -> ForwardBackwardCase:
    """`backward` defaults to the reference gradients of `check`."""
    return ForwardBackwardCase(
        op,
        forward.arguments,
        forward.axis,
        forward.options,
        forward.argument_names,
        wrt=wrt,
        cotangents=cotangents,
        forward=forward,
        backward=backward or make_backward_input(forward, (), cotangents, wrt),
    )
