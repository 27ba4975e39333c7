"""The test case of each public function. A new function needs a `Case` and a reference."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf, log, nan, prod
from typing import Literal

import numpy as np

from . import inputs, reference, segments
from .accuracy import Expected
from .inputs import ArgumentFactory


@dataclass(frozen=True)
class Case:
    """How to call one public function, and what it must return."""

    reference: Callable[..., Expected | tuple[Expected, ...]]
    """Computes expected outputs and error bounds for a block of rows. An output of shape `(rows,)`
    drops `axis`, `(rows, m)` replaces it, and `(rows, m, m)` drops it and appends two axes."""
    special_value_rows: Sequence[tuple[object, ...]]
    """Rows with special values, each as `(*operands, expected)`."""
    make_operands: ArgumentFactory = inputs.make_logits_operand
    """Makes the positional arguments that precede `axis`."""
    variants: Mapping[str, ArgumentFactory] = field(default_factory=dict)
    """Each replaces operands or adds options, and defines the op "function+variant"."""
    read_count: int = 1
    write_count: int = 1
    """The numbers of arrays of the logits' size that the function reads and writes."""
    has_pairwise_output: bool = False
    """Whether a row of n logits gives an n x n output."""
    widens_row_results: bool = False
    """Whether every output but a gradient is float32 for 16-bit input."""
    can_overflow: bool = False
    """True for a function that exists to demonstrate overflow, and so has no error bound."""
    overflow_test_group: Literal["forward", "gradient", "summary"] | None = "forward"
    """The group in which its overflow test failures are counted. None if another case covers it."""
    per_class_options: Sequence[str] = ()
    """Options with one element for each index along `axis`. The others broadcast to the logits."""
    prepass: Callable[..., Mapping[str, object]] | None = None
    """Computes more arguments of `reference` from all rows of every argument but the first."""
    gradient_of: str | None = None
    """The function whose value and gradient this one returns, as autodiff would."""

    def count_bytes_moved(self, shape: Sequence[int], axis: int, itemsize: int) -> int:
        """Return the minimum memory traffic for logits of this `shape`."""
        write_count = self.write_count * (shape[axis] if self.has_pairwise_output else 1)
        return (self.read_count + write_count) * prod(shape) * itemsize

    def get_output_dtype(self, input_dtype: np.dtype, expected: Expected) -> np.dtype:
        """Return the documented default dtype of the output that `expected` is a block of."""
        if expected.last_index is not None:
            return np.dtype(bool if expected.last_index.dtype == bool else np.int64)
        is_widened = self.widens_row_results and (expected.value.ndim == 1 or not self.write_count)
        return np.dtype(np.float32) if is_widened and input_dtype.itemsize == 2 else input_dtype


_INF_ROW, _MASKED_ROW, _NAN_ROW = [1, inf], [-inf, -inf], [1, nan]
_NO_REDUCTION = inputs.make_constant_factory(reduction="none")
_SCALAR_TEMPERATURE = inputs.make_constant_factory(temperature=0.7)
_RETURN_LOGSUMEXP = inputs.make_constant_factory(return_logsumexp=True)
_SOFTCAP = inputs.make_constant_factory(softcap=30.0)
_Z_LOSS = inputs.make_constant_factory(z_loss=1e-2)
_TOP_K, _TOP_P = inputs.make_constant_factory(top_k=50), inputs.make_constant_factory(top_p=0.9)

CASES = {
    "softmax": Case(
        reference.add_logsumexp_option(reference.softmax),
        special_value_rows=[(_INF_ROW, [0, 1]), (_MASKED_ROW, [0, 0]), (_NAN_ROW, [nan, nan])],
        variants={
            "where": inputs.make_causal_mask,
            "temperature": _SCALAR_TEMPERATURE,
            "temperatures": inputs.make_per_row_temperatures,
            "logsumexp": _RETURN_LOGSUMEXP,
            "int_temperature": inputs.make_constant_factory(temperature=2),
            "out": inputs.make_output_buffer,
        },
    ),
    "log_softmax": Case(
        reference.add_logsumexp_option(reference.log_softmax),
        special_value_rows=[
            (_INF_ROW, [-inf, 0]),
            (_MASKED_ROW, _MASKED_ROW),
            (_NAN_ROW, [nan, nan]),
        ],
        variants={"logsumexp": _RETURN_LOGSUMEXP},
    ),
    "logsumexp": Case(
        reference.logsumexp,
        special_value_rows=[(_INF_ROW, inf), (_MASKED_ROW, -inf), (_NAN_ROW, nan)],
        variants={
            "keepdims": inputs.make_constant_factory(keepdims=True),
            "b": inputs.make_logsumexp_factors,
        },
        write_count=0,
    ),
    "naive_softmax": Case(
        reference.naive_softmax,
        special_value_rows=[
            (_INF_ROW, [0, nan]),
            (_MASKED_ROW, [nan, nan]),
            (_NAN_ROW, [nan, nan]),
        ],
        can_overflow=True,
        overflow_test_group=None,
    ),
    "jacobian": Case(
        reference.jacobian,
        special_value_rows=[
            ([inf, inf], [[0.25, -0.25], [-0.25, 0.25]]),
            (_MASKED_ROW, [[0, 0], [0, 0]]),
            (_NAN_ROW, [[nan, nan], [nan, nan]]),
        ],
        has_pairwise_output=True,
        overflow_test_group="gradient",
    ),
    "softmax_vjp": Case(
        reference.softmax_vjp,
        special_value_rows=[([0, 1], [nan, 3], [0, 0]), ([nan, nan], [1, 2], [nan, nan])],
        make_operands=inputs.make_vjp_factory("y", reference.softmax),
        read_count=2,
        overflow_test_group=None,
    ),
    "log_softmax_vjp": Case(
        reference.log_softmax_vjp,
        special_value_rows=[([-inf, 0], [nan, 3], [0, 0]), ([nan, nan], [1, 2], [nan, nan])],
        make_operands=inputs.make_vjp_factory("log_y", reference.log_softmax),
        read_count=2,
        overflow_test_group=None,
    ),
    "cross_entropy": Case(
        reference.cross_entropy,
        special_value_rows=[([inf, inf], 0, log(2)), (_MASKED_ROW, 0, inf), (_NAN_ROW, 0, nan)],
        make_operands=inputs.make_loss_operands,
        variants={
            "ignore_index": inputs.make_partly_ignored_labels,
            "weight": inputs.make_class_weights,
            "int32": inputs.make_int32_labels,
            "sum": inputs.make_constant_factory(reduction="sum"),
            "none": _NO_REDUCTION,
            "temperature": _SCALAR_TEMPERATURE,
            "where": inputs.make_mask_keeping_labels,
            "dtype": inputs.make_working_dtype_option,
            "softcap": _SOFTCAP,
            "z_loss": _Z_LOSS,
        },
        write_count=0,
        overflow_test_group=None,
        widens_row_results=True,
        per_class_options=["weight"],
        prepass=reference.compute_mean_denominator,
    ),
    "cross_entropy_and_grad": Case(
        reference.cross_entropy_and_grad,
        special_value_rows=[
            (_INF_ROW, 0, (inf, [-1, 1])),
            (_MASKED_ROW, 0, (inf, [0, 0])),
            (_NAN_ROW, 0, (nan, [nan, nan])),
        ],
        make_operands=inputs.make_loss_operands,
        variants={
            "soft": inputs.make_soft_targets,
            "one_hot": inputs.make_one_hot_targets,
            "smoothing": inputs.make_constant_factory(label_smoothing=0.1),
            "none": _NO_REDUCTION,
            "temperatures": inputs.make_per_row_temperatures,
            "where": inputs.make_mask_keeping_labels,
            "softcap": _SOFTCAP,
            "z_loss": _Z_LOSS,
        },
        overflow_test_group="gradient",
        widens_row_results=True,
        per_class_options=["weight"],
        prepass=reference.compute_mean_denominator,
        gradient_of="cross_entropy",
    ),
    "entropy": Case(
        reference.entropy,
        special_value_rows=[
            ([inf, inf, 1], log(2)),
            (_INF_ROW, 0),
            (_MASKED_ROW, 0),
            (_NAN_ROW, nan),
        ],
        variants={
            "temperatures": inputs.make_per_row_temperatures,
            "where": inputs.make_causal_mask,
        },
        write_count=0,
        widens_row_results=True,
        overflow_test_group="summary",
    ),
    "kl_divergence": Case(
        reference.kl_divergence,
        special_value_rows=[
            (_INF_ROW, [0, 0], log(2)),
            (_INF_ROW, _INF_ROW, 0),
            ([0, -2000], [0, -inf], inf),
            ([0, 0], _INF_ROW, inf),
            ([0, 0], _MASKED_ROW, inf),
            (_MASKED_ROW, [0, 0], 0),
            (_MASKED_ROW, _MASKED_ROW, 0),
            (_NAN_ROW, [0, -inf], nan),
            ([0, -inf], _NAN_ROW, nan),
        ],
        make_operands=inputs.make_divergence_operands,
        variants={
            "close": inputs.make_close_other_logits,
            "temperatures": inputs.make_per_row_temperatures,
            "where": inputs.make_causal_mask,
        },
        read_count=2,
        write_count=0,
        widens_row_results=True,
        overflow_test_group="summary",
    ),
    "top_log_probs": Case(
        reference.top_log_probs,
        special_value_rows=[
            ([1, inf, 2], 3, ([0, -inf, -inf], [1, 2, 0])),
            ([-0.0, 0, -inf], 1, ([-log(2)], [0])),
            (_MASKED_ROW, 2, (_MASKED_ROW, [0, 1])),
            (_NAN_ROW, 1, ([nan], [0])),
        ],
        make_operands=inputs.make_top_k_operands,
        variants={
            "half": inputs.make_half_row_k,
            "temperatures": inputs.make_per_row_temperatures,
            "where": inputs.make_causal_mask,
        },
        write_count=0,
        overflow_test_group="summary",
    ),
    "sample": Case(
        reference.sample,
        special_value_rows=[
            ([inf, 1, inf], np.array(0.6), 2),
            ([-inf, 0, -inf], np.array(0.0), 1),
            ([-inf, 0, -inf], np.array(1 - 2**-53), 1),
        ],
        make_operands=inputs.make_sample_operands,
        variants={
            "temperature": _SCALAR_TEMPERATURE,
            "top_k": _TOP_K,
            "top_p": _TOP_P,
            "min_p": inputs.make_constant_factory(min_p=0.05),
            "where": inputs.make_mask_keeping_maxima,
            "per_row": inputs.make_per_row_filters,
            "log_prob": inputs.make_constant_factory(return_log_prob=True),
            "num_samples": inputs.make_several_draws,
        },
        write_count=0,
        widens_row_results=True,
        overflow_test_group="summary",
    ),
    "sampling_mask": Case(
        reference.sampling_mask,
        special_value_rows=[
            ([inf, 1, inf], [True, False, True]),
            ([0, -2000, -inf], [True, True, False]),
            (_MASKED_ROW, [False, False]),
            (_NAN_ROW, [False, False]),
        ],
        variants={"top_k": _TOP_K, "top_p": _TOP_P, "per_row": inputs.make_per_row_filters},
        write_count=0,
        overflow_test_group="summary",
    ),
    "log_probs": Case(
        reference.log_probs,
        special_value_rows=[
            ([inf, inf], 0, -log(2)),
            (_INF_ROW, 0, -inf),
            (_MASKED_ROW, 0, -inf),
            (_NAN_ROW, 0, nan),
        ],
        make_operands=inputs.make_loss_operands,
        variants={
            "entropy": inputs.make_constant_factory(return_entropy=True),
            "softcap": _SOFTCAP,
            "ignore_index": inputs.make_partly_ignored_labels,
            "temperatures": inputs.make_per_row_temperatures,
            "where": inputs.make_mask_keeping_labels,
        },
        write_count=0,
        widens_row_results=True,
        overflow_test_group="summary",
    ),
}


def _make_segment_case(reference: Callable[..., Expected], write_count: int = 1) -> Case:
    return Case(
        reference,
        special_value_rows=(),
        make_operands=segments.make_operands,
        variants={"unsorted": segments.make_unsorted_ids},
        write_count=write_count,
        per_class_options=["segment_ids"],
    )


SEGMENT_CASES = {
    "segment_softmax": _make_segment_case(segments.make_elementwise_reference(reference.softmax)),
    "segment_log_softmax": _make_segment_case(
        segments.make_elementwise_reference(reference.log_softmax)
    ),
    "segment_logsumexp": _make_segment_case(
        segments.make_reduction_reference(reference.logsumexp), write_count=0
    ),
}
"""They have their own tests and benchmarks, since their work depends on the ids."""
_ALL_CASES = CASES | SEGMENT_CASES


def _list_ops(cases: Mapping[str, Case]) -> tuple[str, ...]:
    return (*cases, *(f"{name}+{variant}" for name in cases for variant in cases[name].variants))


FUNCTIONS = tuple(CASES)
OPS, SEGMENT_OPS = _list_ops(CASES), _list_ops(SEGMENT_CASES)


def get_case(op: str) -> Case:
    """Look up `op`: a function's name followed by any of its variants, joined with "+"."""
    function, *variants = op.split("+")
    if function not in _ALL_CASES or not set(variants) <= set(_ALL_CASES[function].variants):
        raise ValueError(f"unknown op {op!r}: choose from {', '.join(_list_ops(_ALL_CASES))}")
    return _ALL_CASES[function]
