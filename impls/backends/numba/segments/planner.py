"""Plans a segment op from the shapes and dtypes of its arguments, which may be traced."""

from math import prod
from typing import NamedTuple

from impls.backends.numba.codegen import cpu
from impls.backends.numba.codegen.storage import StorageType
from impls.backends.numba.kernels.arguments import LAUNCH_CONFIG_WORDS, LaunchConfig
from impls.backends.numba.kernels.signature import KernelSignature
from impls.backends.numba.launch import numba_threads
from impls.backends.numba.launch.planner import ELEMENTS_PER_WORKER
from impls.backends.numba.segments.call import MAX_FLOAT32_COUNT, SegmentParameters, SegmentVariant
from impls.core.spec import PER_ELEMENT, PER_ROW, OperandLayout, OpSpec
from impls.core.types import Arguments, Array, Shape

_ID_LIMIT = 2**63
_MAX_NS_PER_ELEMENT = 20


class SegmentPlan(NamedTuple):
    variant: SegmentVariant
    launch: LaunchConfig[int]
    parameters: SegmentParameters[int]
    output_shape: Shape


class SegmentPlanner:
    """Maps a segment op to its dense definition, whose operands are `arrays`, `out`, `scalars`."""

    def __init__(self, spec: OpSpec) -> None:
        [self.axis], [self.output] = spec.axes, spec.outputs
        self.arrays = [operand for operand in spec.inputs if operand.layout is PER_ELEMENT]
        self.scalars = [item for item in spec.inputs if item.layout is OperandLayout.SCALAR]
        self.ids, *self.counts = [
            operand for operand in spec.inputs if operand not in self.arrays + self.scalars
        ]
        self.is_reduction = self.output.layout is not PER_ELEMENT
        dense_spec = spec._replace(
            kernel_name=spec.kernel_name.removeprefix("segment_"),
            inputs=(*self.arrays, *self.scalars),
            outputs=(self.output._replace(layout=PER_ROW if self.is_reduction else PER_ELEMENT),),
        )
        self._signature = KernelSignature.from_spec(dense_spec)

    def get_id_limit(self, arguments: Arguments) -> int:
        return min([_ID_LIMIT, *(operand.get_value(arguments) for operand in self.counts)])

    def plan_call(self, shape: Shape, ids: Array, id_limit: int, drops_ids: bool) -> SegmentPlan:
        """`shape` is not empty, and `id_limit` is at least 1."""
        before, length, after = shape[: self.axis], shape[self.axis], shape[self.axis + 1 :]
        inner_size, element_count, id_bits = prod(after), prod(shape), 8 * ids.dtype.itemsize
        lanes = min(cpu.get_lane_count(self._signature.bits), 1 << (inner_size - 1).bit_length())
        id_storage = StorageType(f"uint{id_bits}", id_bits)
        has_exact_counts = self._signature.bits == 64 or length <= MAX_FLOAT32_COUNT
        variant = SegmentVariant(self._signature, id_storage, lanes * (lanes > 1), has_exact_counts)

        task_count = max(1, min(numba_threads.MAX_THREADS, element_count // ELEMENTS_PER_WORKER))
        # The launcher takes `element_count` as the nanoseconds after which a call has stalled.
        launch = LaunchConfig(*[1] * LAUNCH_CONFIG_WORDS)._replace(
            element_count=_MAX_NS_PER_ELEMENT * element_count,
            task_count=task_count,
            max_workers=task_count,
        )
        output_length = id_limit if self.is_reduction else length
        max_id = min(id_limit, 2 ** (id_bits - (ids.dtype.kind == "i"))) - 1
        sizes = (prod(before), length, inner_size, output_length)
        parameters = SegmentParameters(*sizes, max_id, int(drops_ids))
        return SegmentPlan(variant, launch, parameters, (*before, output_length, *after))
