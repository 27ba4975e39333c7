"""Packs a block's rows of `x` for the matrix products, and unpacks its rows of `dx`."""

from collections.abc import Iterator
from typing import NamedTuple

from impls.backends.numba.codegen.control_flow import emit_if, emit_loop
from impls.backends.numba.codegen.cpu import VECTOR_BYTES
from impls.backends.numba.codegen.memory import Pointer
from impls.backends.numba.codegen.values import (
    Value,
    cast_width,
    minimum,
    select,
    to_index,
    transpose_blocks,
)
from impls.backends.numba.gemm.vectors import Span, iterate_vectors, make_tail_mask
from impls.backends.numba.linear.arguments import Order
from impls.backends.numba.linear.workspace import Workspace
from impls.core.spec import OperandLayout


class Matrix(NamedTuple):
    """A matrix in the working dtype, whose minor axis can be read in full vectors."""

    start: Value
    stride: Value


class BlockPacker:
    def __init__(
        self, workspace: Workspace, block: Value, first_row: Value, row_count: Value
    ) -> None:
        self.signature = signature = workspace.signature
        self.parameters = parameters = workspace.parameters
        self.arrays, self._first_row, self._row_count = workspace.arrays, first_row, row_count
        self.x = self.arrays.x + first_row * parameters.x_row_stride
        self.dx = Matrix(block + parameters.dx_offset, parameters.column_pitch)
        self.packed = {
            Order.ROW_MAJOR: Matrix(block + parameters.row_major_offset, parameters.row_pitch),
            Order.COLUMN_MAJOR: Matrix(
                block + parameters.column_major_offset, parameters.column_pitch
            ),
        }
        self._x_strides = self._order_axes(parameters.x_row_stride, parameters.x_feature_stride)
        # A vector that starts in the last rows could extend past the end of x.
        bytes_after = (workspace.launch.row_count - first_row - row_count) * parameters.x_row_stride
        self._is_copied = (bytes_after < VECTOR_BYTES) | int(not signature.reads_x_in_place)
        pairs = zip(self.packed[signature.x_order], (self.x, self._x_strides[0]), strict=True)
        self.packed[signature.x_order] = Matrix(*(select(self._is_copied, *pair) for pair in pairs))

    def _order_axes[T](self, for_rows: T, for_features: T) -> tuple[T, T]:
        """Map `(rows, features)` to the `(major, minor)` axes of `x`, or the reverse."""
        is_row_major = self.signature.x_order is Order.ROW_MAJOR
        return (for_rows, for_features) if is_row_major else (for_features, for_rows)

    def pack(self, rows: Span) -> None:
        """Fill these rows of `packed`, in each order that a product needs."""
        majors, minors = self._order_axes(rows, (to_index(0), self.parameters.feature_count))
        with emit_if(self._is_copied):
            self._copy(majors, minors)
        if self.signature.transposes_x:
            source, target = self._order_axes(*self.packed.values())
            for major, minor, vectors in self._iterate_transposed(source, majors, minors):
                for i, vector in enumerate(vectors):
                    self._locate(target, minor + i, major).store(vector)

    def _locate(self, matrix: Matrix, major: Value, minor: Value) -> Pointer:
        start = Pointer.from_address(matrix.start)
        return start + major * matrix.stride + minor * self.signature.itemsize

    def _copy(self, majors: Span, minors: Span) -> None:
        """Copy `x` in its own order, centered and converted to the working dtype."""
        signature, (major_stride, minor_stride) = self.signature, self._x_strides
        lanes, x_itemsize = signature.lanes, signature.x_storage.itemsize
        for major in emit_loop(*majors):
            for minor, mask in iterate_vectors(*minors, signature.bits):
                # Each is an index, followed by the lanes and the mask of a load along that axis.
                row, feature = self._order_axes((major, 0, None), (minor, lanes, mask))
                source = Pointer.from_address(self.x) + major * major_stride
                if signature.is_x_strided:
                    source = (source + minor * minor_stride).to_strided(minor_stride)
                else:
                    source += minor * x_itemsize
                vector = self._load_losslessly(source, lanes, mask)
                if signature.has_center:
                    center = Pointer.from_address(self.arrays.center) + feature[0] * x_itemsize
                    vector -= self._load_losslessly(center, *feature[1:])
                vector = cast_width(vector, signature.bits)
                vector = self._mask_ignored_rows(vector, self._first_row + row[0], *row[1:])
                self._locate(self.packed[signature.x_order], major, minor).store(vector)

    def _mask_ignored_rows(
        self, vector: Value, row: Value, lanes: int = 0, mask: Value | None = None
    ) -> Value:
        """Keep a NaN in an ignored row of `x` out of `dw`, and one in `w` out of its `dx`."""
        if not any(
            operand.layout is OperandLayout.IGNORE_INDEX for operand in self.signature.loss.operands
        ):
            return vector
        labels = (Pointer.from_address(self.arrays.labels) + 8 * row).load(False, 64, lanes, mask)
        return select(labels != self.parameters.ignore_index, vector, 0.0)

    def _load_losslessly(self, pointer: Pointer, lanes: int, mask: Value | None) -> Value:
        """Load values of the dtype of `x`, widened to the working dtype but not narrowed to it."""
        storage = self.signature.x_storage
        raw = pointer.load(storage.is_float, storage.bits, lanes, mask)
        return storage.decode(raw, max(storage.bits, self.signature.bits))

    def _iterate_transposed(
        self, source: Matrix, majors: Span, minors: Span
    ) -> Iterator[tuple[Value, Value, list[Value]]]:
        """Loop over square tiles: the first major and minor index, and the transposed vectors."""
        bits, lanes = self.signature.bits, self.signature.lanes
        for major in emit_loop(*majors, lanes):
            clamped = [minimum(major + i, majors[1] - 1) for i in range(lanes)]
            for minor in emit_loop(*minors, lanes):
                vectors = [self._locate(source, i, minor).load(True, bits, lanes) for i in clamped]
                yield major, minor, transpose_blocks(vectors)

    def unpack_dx(self, features: Span) -> None:
        """Transpose these features of the block's `dx` into the output."""
        signature, feature_count = self.signature, self.parameters.feature_count
        storage, rows = signature.x_storage, (to_index(0), self._row_count)
        for feature, row, vectors in self._iterate_transposed(self.dx, features, rows):
            tail_mask = make_tail_mask(feature_count - feature, signature.bits, signature.lanes)
            is_full = feature + signature.lanes <= feature_count
            for condition, mask in ((is_full, None), (~is_full, tail_mask)):
                with emit_if(condition):
                    # In reverse, so that the last row overwrites the padding lanes past it.
                    for i, vector in reversed([*enumerate(vectors)]):
                        dx_row = self._first_row + minimum(row + i, self._row_count - 1)
                        offset = (dx_row * feature_count + feature) * storage.itemsize
                        target = Pointer.from_address(self.arrays.dx + offset)
                        target.store(storage.encode(self._mask_ignored_rows(vector, dx_row)), mask)
