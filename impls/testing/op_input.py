"""The arguments of one call of an op, and the comparison of its result with the reference."""

from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np

from . import segments
from .accuracy import (
    Expected,
    compute_ulp_errors,
    get_ulp_threshold,
    to_float64,
    to_high_precision,
)
from .cases import Case, get_case
from .inputs import Arguments

type ExpectedBlock = tuple[int, slice, Expected]
"""`(output_index, rows, expected)`: what a block of rows of one output must hold."""

_ELEMENTS_PER_BLOCK = 2**15
_MAX_OUTPUT_SIZE = 2**27


class UnsupportedError(ValueError):
    """The implementation cannot run this input. The message says why."""


@np.errstate(all="ignore")
def _sum_blocks(blocks: Sequence[Expected]) -> Expected:
    """The sum has the default bound, plus whatever each term's bound has above that."""
    total = np.concatenate([block.value for block in blocks]).sum(keepdims=True)
    expected = Expected(total, np.maximum(1, abs(to_float64(total))), is_summed=True)
    excess = sum(np.sum((block.eps_count - expected.eps_count) * block.scale) for block in blocks)
    return expected._replace(eps_count=expected.eps_count + excess / expected.scale)


@dataclass
class OpInput:
    """The call `function(*arguments, axis, **options)`, where `op` is "function+variant"."""

    op: str
    arguments: tuple[Any, ...]
    axis: int | None
    options: dict[str, Any] = field(default_factory=dict)
    argument_names: tuple[str, ...] = ()
    """The parameter names of `arguments`."""
    original_input: Any = None
    """The first argument as the caller passes it, such as a list, if not as a NumPy array."""
    is_view: bool = False
    """Whether the first argument is a view whose strides a benchmark must preserve."""
    uses_double_double: bool = True
    """If False, the reference computes in float64 for float64 input too, which is much faster."""

    @property
    def function(self) -> str:
        return self.op.partition("+")[0]

    @property
    def case(self) -> Case:
        return get_case(self.op)

    @property
    def has_segments(self) -> bool:
        return self.function in segments.FUNCTIONS

    @property
    def default_axis(self) -> int:
        return 0 if self.has_segments else -1

    @property
    def x(self) -> np.ndarray:
        return self.arguments[0]

    @property
    def row_length(self) -> int:
        return self.x.size if self.axis is None else self.x.shape[self.axis]

    @property
    def element_count(self) -> int:
        """The number of elements processed, as a measure of the work."""
        return self.x.size * (self.row_length if self.case.has_pairwise_output else 1)

    @property
    def bytes_moved(self) -> int:
        """One read of each input that is as large as the logits, and one write of the result."""
        x = self.x
        read_count = sum(
            isinstance(value, np.ndarray) and (value.shape, value.dtype) == (x.shape, x.dtype)
            for value in self.get_named_inputs().values()
        )
        extra_bytes = (read_count - self.case.read_count) * x.nbytes
        return self.case.count_bytes_moved(x.shape, self.axis or 0, x.itemsize) + extra_bytes

    def copy(self) -> Self:
        """Return a deep copy, for a function that may overwrite its arguments."""
        return deepcopy(self)

    def run(self, backend: object) -> Any:
        """Call the function of this name on `backend`, which may be any namespace."""
        return getattr(backend, self.function)(*self.arguments, self.axis, **self.options)

    def check(self, result: object) -> tuple[float, bool]:
        """Return the maximum error in ULP, and whether it is small enough to be correct."""
        max_error = float(self.compute_row_errors(result).max())
        return max_error, max_error < get_ulp_threshold(self.x.dtype)

    def compute_row_errors(self, result: object) -> np.ndarray:
        """Return each row's maximum error in ULP. The error of a reduction counts in every row."""
        errors = np.zeros(self.x.size // self.row_length)
        for block, actual, expected in self.pair_with_expected(result, self.iter_expected_blocks()):
            error = compute_ulp_errors(actual, expected, self.x.dtype)
            errors[block] = np.maximum(errors[block], error.reshape(len(error), -1).max(-1))
        return errors

    def pair_with_expected(
        self, result: object, expected_blocks: Iterable[ExpectedBlock]
    ) -> Iterator[tuple[slice, np.ndarray, Expected]]:
        """Yield `(rows, actual, expected)` for each expected block, checking `result`'s shapes."""
        outputs = result if isinstance(result, tuple) else (result,)
        rows: dict[int, np.ndarray] = {}
        for output_index, block, expected in expected_blocks:
            if output_index not in rows:
                if output_index >= len(outputs):
                    raise ValueError(f"expected a tuple of more than {len(outputs)} outputs")
                output = np.asarray(outputs[output_index])
                rows[output_index] = self._reshape_output(output, expected)
            yield block, rows[output_index][block], expected
        if len(outputs) > len(rows):
            raise ValueError(f"expected {len(rows)} output(s), got a tuple of {len(outputs)}")

    def iter_expected_blocks(self) -> Iterator[ExpectedBlock]:
        """Run the reference on one block of rows at a time, which bounds its memory use."""
        summands: dict[int, list[Expected]] = {}
        for block, arguments in self.iter_argument_blocks():
            with np.errstate(all="ignore"):
                outputs = self.case.reference(**arguments)
            outputs = (outputs,) if isinstance(outputs, Expected) else outputs
            for output_index, expected in enumerate(outputs):
                if expected.is_summed:
                    summands.setdefault(output_index, []).append(expected)
                else:
                    yield output_index, block, expected
        for output_index, blocks in summands.items():
            yield output_index, slice(None), _sum_blocks(blocks)

    def get_named_inputs(self) -> dict[str, Any]:
        """Return every argument but `out`, by parameter name."""
        options = {name: value for name, value in self.options.items() if name != "out"}
        return dict(zip(self.argument_names, self.arguments, strict=True)) | options

    def reshape_to_rows(self, array: np.ndarray) -> np.ndarray:
        if self.axis is None:
            return array.reshape(1, -1)
        return np.moveaxis(array, self.axis, -1).reshape(-1, array.shape[self.axis])

    def _reshape_output(self, result: np.ndarray, expected: Expected) -> np.ndarray:
        """Check the shape of one output, and reshape it to one row per row of logits."""
        x, row_shape = self.x, expected.value.shape[1:]
        batch_shape = [] if self.axis is None else np.delete(x.shape, self.axis).tolist()
        shape = [] if expected.is_summed else [*batch_shape, *row_shape]
        replaces_axis = len(row_shape) == 1 and "num_samples" not in self.options
        if replaces_axis and self.axis is None:
            shape = list(x.shape) if row_shape[0] == x.size else [1] * x.ndim
        elif replaces_axis and self.axis is not None:
            shape.insert(self.axis % x.ndim, shape.pop())
        if list(result.shape) != shape:
            raise ValueError(f"the result has shape {result.shape}, not {tuple(shape)}")
        if replaces_axis:
            return self.reshape_to_rows(result)
        return result.reshape(-1, *row_shape)

    def iter_argument_blocks(self) -> Iterator[tuple[slice, dict[str, Any]]]:
        """Yield each block of rows with the reference's arguments for it."""
        widen = partial(to_high_precision, uses_double_double=self.uses_double_double)
        per_row: dict[str, np.ndarray] = {}
        shared: Arguments = {}
        for name, value in self.get_named_inputs().items():
            if name == "dtype":  # the expected values do not depend on it
                continue
            if not isinstance(value, np.ndarray):
                shared[name] = value
            elif name in self.case.per_class_options:
                shared[name] = widen(value)
            elif name == "rng" and "num_samples" in self.options:
                per_row[name] = value.reshape(-1, value.shape[-1])
            elif name in self.argument_names and value.ndim < self.x.ndim:
                per_row[name] = value.reshape(-1)
            else:
                per_row[name] = self.reshape_to_rows(np.broadcast_to(value, self.x.shape))
        if self.case.prepass:
            later_operands = {name: widen(per_row[name]) for name in list(per_row)[1:]}
            shared |= self.case.prepass(**later_operands, **shared)
        row_count = self.x.size // self.row_length
        rows_per_block = max(1, _ELEMENTS_PER_BLOCK * row_count // self.element_count)
        for start in range(0, row_count, rows_per_block):
            block = slice(start, start + rows_per_block)
            operands = {name: widen(rows[block]) for name, rows in per_row.items()}
            yield block, shared | operands


def make_op_input(op: str, x: np.ndarray, axis: int | None = -1) -> OpInput:
    """Make the arguments of `op` for the logits `x`."""
    case = get_case(op)
    row_axis = -1 if axis is None else axis
    if case.has_pairwise_output and (output_size := x.size * x.shape[row_axis]) > _MAX_OUTPUT_SIZE:
        raise UnsupportedError(f"its result would take {output_size * x.itemsize / 1e9:,.1f} GB")
    arguments = case.make_operands(x, row_axis)
    argument_names = tuple(arguments)
    for variant in op.split("+")[1:]:
        arguments |= case.variants[variant](x, row_axis)
    operands = tuple(arguments.pop(name) for name in argument_names)
    return OpInput(op, operands, axis, arguments, argument_names)
