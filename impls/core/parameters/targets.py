"""The parameters that hold a loss's targets."""

import numpy as np

from impls.core.parameters.arrays import ArrayParameter
from impls.core.schema import OpSpecBuilder
from impls.core.spec import BATCH, PER_ROW, CallShapes, Operand, OperandLayout
from impls.core.types import Array, Shape


class Labels(ArrayParameter):
    """An index along the dimension "classes" for each row. It becomes the operand `labels`."""

    def add_to_spec(self, builder: OpSpecBuilder, value: Array) -> None:
        self.require_integers(builder, value, "integer labels")
        builder.add_array(self, value.dtype, name="labels")
        builder.label_dtype, builder.needs_prepass = value.dtype, True

    def check_values(self, value: Array, operand: Operand, shapes: CallShapes) -> Array:
        if operand.layout is not PER_ROW or not value.size:
            return value
        labels, class_count = np.asarray(value), shapes.sizes["classes"]
        # argmin and argmax have a third of the overhead of min and max.
        if 0 <= labels.item(labels.argmin()) <= labels.item(labels.argmax()) < class_count:
            return value
        is_invalid = (labels < 0) | (labels >= class_count)
        for option in shapes.spec.inputs:
            if option.layout is OperandLayout.IGNORE_INDEX:
                is_invalid &= labels != option.constant
        if is_invalid.any():
            raise ValueError(
                f"{self.name} holds the label {labels[is_invalid].flat[0]}, out of range for "
                f"{class_count} classes"
            )
        return value


class Target(Labels):
    """Labels, or the operand `probabilities` if it has the rank of the logits."""

    def get_dims(self, ndim: int, x_ndim: int) -> tuple[str, ...]:
        return (BATCH, "classes") if ndim == max(x_ndim, 1) else self.dims

    def add_to_spec(self, builder: OpSpecBuilder, value: Array) -> None:
        dims = self.get_dims(value.ndim, builder.ndim)
        if dims == self.dims:
            super().add_to_spec(builder, value)
        else:
            dtype = self.require_float(builder, value, builder.working_dtype)
            builder.add_array(self, dtype, dims, name="probabilities")

    def check_shape(self, shape: Shape, operand: Operand, shapes: CallShapes) -> None:
        if shape != shapes.get_shape(operand):
            batch_shape = shapes.get_shape(operand._replace(layout=PER_ROW))
            raise ValueError(
                f"{self.name} must have shape {batch_shape} (labels) or {(*shapes.shape,)} "
                f"(probabilities), not {(*shape,)}"
            )
