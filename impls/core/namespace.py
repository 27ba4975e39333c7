"""`ArrayNamespace`: the array operations that derivative rules and decompositions use."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple, Protocol, cast

from impls.core.dtypes import parse_float_dtype
from impls.core.types import Arguments, Array, Axes, DType, Results, Shape

type BlockFunction = Callable[..., tuple[list[Array], list[Array]]]
"""Takes a block of rows of each operand. Returns per-row outputs, and terms to sum over blocks."""

_BLOCK_ALIGNMENT = 16


class Ops(Protocol):
    """One backend's ops. Each is also a method, with its public signature."""

    def _call_op(self, op_name: str, arguments: Arguments) -> Results: ...

    def __getattr__(self, op_name: str) -> Callable[..., Results]: ...


def balance_block_rows(row_count: int, max_rows: int) -> int:
    """Return the size of the fewest blocks that cover the rows, as equal as is aligned."""
    block_rows = -(-row_count // -(-row_count // max_rows))
    return min(max_rows, block_rows + -block_rows % _BLOCK_ALIGNMENT)


class Product(NamedTuple):
    """A matrix product that has not been computed yet."""

    a: Array
    b: Array


class ArrayNamespace:
    """Extends `numpy`, `torch` or `jax.numpy` with the operations that they spell differently.

    Any other attribute, such as `xp.where`, is the library's own. The defaults here are NumPy's.
    """

    can_overwrite = False
    """Whether temporaries may be updated in place, since nothing differentiates or traces them."""

    def __init__(self, library: ModuleType, ops: Ops | None = None) -> None:
        """Code that calls no op needs no `ops`."""
        self._library = library
        self.ops = cast("Ops", ops)

    def __getattr__(self, name: str) -> Any:
        value = vars(self)[name] = getattr(self._library, name)
        return value

    def call_op(self, op_name: str, arguments: Arguments) -> Results:
        """Call an op with all the arguments of its schema, internal ones included."""
        return self.ops._call_op(op_name, arguments)

    def astype(self, array: Array, dtype: DType) -> Array:
        return array if array.dtype == dtype else array.astype(dtype)

    def matmul(self, a: Array, b: Array) -> Array:
        return a @ b

    def get_product_dtype(self, working_dtype: DType, *dtypes: DType) -> DType:
        """Return the dtype in which `matmul` takes operands of `dtypes` for `working_dtype`."""
        return working_dtype

    def cast_weights(self, w: Array, product_dtype: DType) -> Array:
        """Prepare the second operand of `matmul`, unless that converts it piece by piece."""
        return self.astype(w, product_dtype)

    def defer_matmul(self, a: Array, b: Array) -> Array | Product:
        """Return `a @ b` as a term for `accumulate`, which may then add it in place."""
        return Product(a, b) if self.can_overwrite else self.matmul(a, b)

    def add_product(self, total: Array | None, a: Array, b: Array) -> Array:
        return self.accumulate(total, self.matmul(a, b))

    def accumulate(self, total: Array | None, term: Array | Product) -> Array:
        if isinstance(term, Product):
            return self.add_product(total, *term)
        return term if total is None else self.add_to(total, term)

    def get_min_block_rows(self, row_count: int) -> int:
        """Return how many rows an efficient matrix product needs, whatever memory that takes."""
        return 1

    def make_zeros(self, shape: Shape, dtype: DType, like: Array) -> Array:
        """Return zeros on the device of `like`."""
        return self.zeros(shape, dtype=dtype)

    def make_buffer(self, shape: Shape, like: Array) -> Array:
        """Return an uninitialized array with the dtype and the device of `like`."""
        return self.empty(shape, like.dtype)

    def make_indices(self, count: int, like: Array) -> Array:
        """Return `arange(count)` on the device of `like`."""
        return self.arange(count)

    def scatter(self, values: Array, indices: Array, axis: int, shape: Shape) -> Array:
        """Return zeros of `shape`, with `values` added at `indices` along `axis`."""
        raise NotImplementedError

    def take_slices(self, array: Array, indices: Array, axis: int) -> Array:
        return self.take(array, indices, axis)

    def sum_segments(self, terms: Array, ids: Array, count: int) -> Array:
        """Sum along axis 0 the `terms` that have each id below `count`, accumulating in float64."""
        totals = self.zeros((count, *terms.shape[1:]))
        self.add.at(totals, ids, self.astype(terms, self.float64))
        return self.astype(totals, terms.dtype)

    def max_segments(self, values: Array, ids: Array, count: int, lowest: float) -> Array:
        """Like `sum_segments`, with `lowest` for an empty segment. It has no derivative."""
        maxima = self.full((count, *values.shape[1:]), lowest, values.dtype)
        self.maximum.at(maxima, ids, values)
        return maxima

    def vjp(self, function: Callable[..., Any], *primals: Array) -> tuple[Any, Callable[..., Any]]:
        """Return the outputs of `function`, and the function from their gradients to those of
        `primals`."""
        raise NotImplementedError

    def scale_saved_gradient(self, gradient: Array, factor: Array) -> Array:
        """Multiply a gradient that the forward pass has saved. A subclass may do so in place."""
        return gradient * factor

    def add_to(self, temporary: Array, term: Array) -> Array:
        """Return `temporary + term`, in place if the namespace allows that."""
        return self.add(temporary, term, out=temporary) if self.can_overwrite else temporary + term

    def multiply_by(self, temporary: Array, factor: Array | float) -> Array:
        """Return `temporary * factor`, in place if the namespace allows that."""
        if self.can_overwrite:
            return self.multiply(temporary, factor, out=temporary)
        return temporary * factor

    def scale_and_cast(self, temporary: Array, factor: Array | float, dtype: DType) -> Array:
        return self.astype(self.multiply_by(temporary, factor), dtype)

    def map_row_blocks(
        self,
        compute_block: BlockFunction,
        operands: Sequence[Array],
        max_rows: int | None,
        is_kept: Array | None = None,
    ) -> tuple[list[Array], list[Array]]:
        """Apply `compute_block` to blocks along axis 0 of `operands`.

        Return its per-row outputs concatenated, and its other outputs summed. With no `max_rows`
        there is one block. A row that `is_kept` excludes gives zeros, so a subclass may skip it.
        """
        row_count = operands[0].shape[0]
        if max_rows is None or row_count <= max_rows:
            outputs, terms = compute_block(*operands)
            return outputs, [self.accumulate(None, term) for term in terms]
        outputs = []
        sums: list[Array] = []
        block_rows = balance_block_rows(row_count, max_rows)
        for start in range(0, row_count, block_rows):
            rows = slice(start, start + block_rows)
            blocks, terms = compute_block(*[operand[rows] for operand in operands])
            outputs = outputs or [
                self.make_buffer((row_count, *block.shape[1:]), block) for block in blocks
            ]
            for output, block in zip(outputs, blocks, strict=True):
                output[rows] = block
            sums = [*map(self.accumulate, sums or [None] * len(terms), terms, strict=True)]
            del terms  # before the next block allocates its own
        return outputs, sums

    def parse_dtype(self, dtype: object) -> DType:
        """Return the library's spelling of the argument `dtype`."""
        parsed = parse_float_dtype("dtype", dtype)
        return getattr(self._library, parsed.name, parsed)

    def get_working_dtype(self, *dtypes: DType) -> DType:
        return self.float64 if any(dtype == self.float64 for dtype in dtypes) else self.float32

    def widen(self, array: Array) -> Array:
        """Cast to at least float32."""
        return array if array.dtype == self.float64 else self.astype(array, self.float32)

    def replace_inf_with_zero(self, array: Array) -> Array:
        """Widen `array`, and replace each infinity with 0."""
        return self.where(self.isinf(array), 0, self.widen(array))

    def subtract_infinities(self, array: Array) -> Array:
        """Like `replace_inf_with_zero`. In JAX, the derivative is 1 at an infinity too."""
        return self.replace_inf_with_zero(array)

    def sum_rows(self, array: Array, axes: Axes) -> Array:
        """Sum over `axes` and keep them. PyTorch would take an empty `axes` to mean all."""
        return array.sum(axes, keepdims=True) if axes else array

    def expand_rows(self, array: Array, axes: Axes) -> Array:
        """Insert the reduced `axes` into a per-row array. A 0-d array already broadcasts."""
        if not array.ndim:
            return array
        shape = list(array.shape)
        for axis in axes:
            shape.insert(axis, 1)
        return array.reshape(shape)

    def sum_to_shape(self, gradient: Array, shape: Shape, dtype: DType) -> Array:
        """Reduce `gradient` to the shape and dtype of an argument that was broadcast."""
        padded_shape = (1,) * (gradient.ndim - len(shape)) + tuple(shape)
        axes = tuple(axis for axis, size in enumerate(padded_shape) if size != gradient.shape[axis])
        return self.astype(self.sum_rows(gradient, axes).reshape(shape), dtype)
