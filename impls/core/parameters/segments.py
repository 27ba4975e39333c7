"""The parameters that divide an axis into segments."""

import numpy as np

from impls.core.dtypes import INT64
from impls.core.parameters.arrays import ArrayParameter
from impls.core.parameters.options import Integer
from impls.core.schema import OpSpecBuilder
from impls.core.spec import SEGMENTS, CallShapes, Operand, OperandLayout
from impls.core.types import Array, Shape

_MAX_INT32 = 2**31 - 1


class SegmentIds(ArrayParameter):
    """The segment of each index along the reduced axis."""

    def add_to_spec(self, builder: OpSpecBuilder, value: Array) -> None:
        self.require_integers(builder, value, "integers")
        builder.add_array(self, value.dtype)

    def check_shape(self, shape: Shape, operand: Operand, shapes: CallShapes) -> None:
        super().check_shape(shape, operand, shapes)
        if (count := shapes.sizes.get(SEGMENTS, 0)) < 0:
            raise ValueError(f"num_segments must be None or at least 0, not {count}")

    def check_values(self, value: Array, operand: Operand, shapes: CallShapes) -> Array:
        ids, count = np.asarray(value), shapes.sizes.get(SEGMENTS)
        if not ids.size:
            return value
        # As unsigned integers, negative ids are the largest, so one pass checks both bounds.
        limit = 2 ** min(63, 8 * ids.itemsize - (ids.dtype.kind == "i"))
        unsigned = ids.view(f"u{ids.itemsize}")
        if (largest := int(unsigned.max())) >= (limit if count is None else min(limit, count)):
            expected = "0 up to 2**63" if count is None else f"0 up to num_segments={count}"
            raise ValueError(
                f"{self.name} holds the id {ids[unsigned.argmax()]}, which is not from {expected}"
            )
        if largest > _MAX_INT32 and shapes.spec.framework == "jax":  # which may truncate ids
            is_reduction = SEGMENTS in shapes.spec.outputs[0].dims
            return value if is_reduction else np.unique(ids, return_inverse=True)[1]
        return value


class SegmentCount(Integer):
    """A size, so no spec depends on its value. An output that has this size needs a number."""

    is_size = True

    def add_to_spec(self, builder: OpSpecBuilder, value: int | None) -> None:
        if value is not None:
            builder.add_input(self, OperandLayout.SIZE, INT64)
        elif any(SEGMENTS in output.dims for output in builder.outputs):
            builder.needs_segment_count = True
