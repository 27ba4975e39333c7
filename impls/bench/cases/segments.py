"""The segment functions on several distributions of segment sizes."""

from dataclasses import replace

import numpy as np

from ...testing import OpInput, make_op_input, segments
from ...testing.cases import SEGMENT_OPS
from ..harness.workload import Workload
from . import forward_backward

AUTODIFF_OPS = tuple(
    f"{name}{forward_backward.SUFFIX}{order}"
    for name in segments.FUNCTIONS
    for order in ("", "+unsorted")
)
OPS = (*SEGMENT_OPS, *AUTODIFF_OPS)

WORKLOADS = {
    **{name: (name, Workload((10**6,), axis=0)) for name in segments.SIZE_DISTRIBUTIONS},
    "8-heads": ("heavy-tailed", Workload((125_000, 8), axis=0)),
}
"""For each name, the distribution of sizes and the logits."""
DEFAULT_WORKLOADS = ("heavy-tailed", "short-segments", "long-segments", "8-heads")


def make_segment_case(
    op: str, x: np.ndarray, axis: int | None, distribution: str, seed: int = 0
) -> OpInput:
    forward = make_op_input(op.replace(forward_backward.SUFFIX, ""), x, axis)
    operands = segments.draw_id_arguments(distribution, "+unsorted" not in op, x, axis or 0, seed)
    forward = replace(forward, arguments=(x, *operands.values()))
    if op in SEGMENT_OPS:
        return forward
    shape = list(x.shape)
    if forward.function == "segment_logsumexp":
        shape[axis or 0] = forward.arguments[-1]
    cotangent = np.random.default_rng(2).standard_normal(shape).astype(x.dtype)
    return forward_backward.add_backward_pass(op, forward, (cotangent,), ("x",))


def make_named_case(op: str, name: str, dtype: str = "float32", seed: int = 0) -> OpInput:
    distribution, workload = WORKLOADS[name]
    x = workload._replace(dtype=dtype).make_logits()
    return make_segment_case(op, x, workload.axis, distribution, seed)
