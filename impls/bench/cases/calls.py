"""Calls with options and input types that the grid does not cover."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ...testing import OpInput, make_op_input
from ..harness.packages import import_or_skip
from ..harness.workload import Workload

SHAPES = {"small": (20, 10), "middling": (2000, 300)}
"""The keys, like those of `CALLS`, are stored in reports and as asv parameters."""


def _make_tensor_case(x: np.ndarray) -> OpInput:
    return replace(
        make_op_input("softmax", x), original_input=import_or_skip("torch").from_numpy(x)
    )


def _make_list_case(x: np.ndarray) -> OpInput:
    return replace(make_op_input("softmax", x), original_input=x.tolist())


def _make_strided_case(x: np.ndarray) -> OpInput:
    return replace(make_op_input("softmax", x.repeat(2, -1)[:, ::2]), is_view=True)


def _make_jacobian_case(x: np.ndarray) -> OpInput:
    """Use at most 64 x 100 logits, whose Jacobian is about the size of the larger input."""
    return make_op_input("jacobian", x[:64, :100].copy())


CALLS: dict[str, Callable[[np.ndarray], OpInput]] = {
    "softmax, axis=None": partial(make_op_input, "softmax", axis=None),
    "softmax of a tensor": _make_tensor_case,
    "softmax of a list": _make_list_case,
    "softmax, an int temperature": partial(make_op_input, "softmax+int_temperature"),
    "softmax of every second column": _make_strided_case,
    "logsumexp, axis=None": partial(make_op_input, "logsumexp", axis=None),
    "logsumexp, keepdims": partial(make_op_input, "logsumexp+keepdims"),
    "logsumexp, b": partial(make_op_input, "logsumexp+b"),
    "cross_entropy, ignore_index": partial(make_op_input, "cross_entropy+ignore_index"),
    "cross_entropy, weight": partial(make_op_input, "cross_entropy+weight"),
    "cross_entropy, int32 labels": partial(make_op_input, "cross_entropy+int32"),
    "cross_entropy, sum": partial(make_op_input, "cross_entropy+sum"),
    "cross_entropy, none": partial(make_op_input, "cross_entropy+none"),
    "cross_entropy_and_grad, soft targets": partial(make_op_input, "cross_entropy_and_grad+soft"),
    "cross_entropy_and_grad, smoothing": partial(make_op_input, "cross_entropy_and_grad+smoothing"),
    "log_softmax_vjp": partial(make_op_input, "log_softmax_vjp"),
    "jacobian": _make_jacobian_case,
}


def make_call_case(call_name: str, size_name: str) -> OpInput:
    return CALLS[call_name](Workload(SHAPES[size_name]).make_logits())
