"""Inline code for one contiguous row, which needs no argument block, planner or workspace."""

from impls.backends.numba.codegen import cpu
from impls.backends.numba.codegen.control_flow import emit_if, emit_loop
from impls.backends.numba.codegen.memory import Pointer
from impls.backends.numba.codegen.values import Value, build_vector, minimum, to_index
from impls.backends.numba.kernels.arguments import LAUNCH_CONFIG_WORDS, LaunchConfig
from impls.backends.numba.kernels.config import DEFAULT_CONFIG, IntermediateStorage
from impls.backends.numba.kernels.signature import KernelSignature
from impls.backends.numba.schedules.inner import InnerEmitter
from impls.backends.numba.schedules.task import Task, TileView

_MAX_COPIED_LENGTH = 16
"""A caller typically fills such a short row by scalar stores, on which a vector load would stall.
So it is loaded element by element into a padded copy."""


def emit_single_row(
    signature: KernelSignature,
    length: Value,
    arrays: dict[str, TileView],
    scalars: dict[str, Value],
) -> None:
    graph, bits, one = signature.graph, signature.bits, to_index(1)
    launch = LaunchConfig(*[one] * LAUNCH_CONFIG_WORDS)
    task = Task.make_standalone(launch, one, length, arrays, scalars)
    has_buffer = graph.intermediate_output is not None
    storage = IntermediateStorage.OUTPUT if has_buffer else IntermediateStorage.NONE
    config = DEFAULT_CONFIG._replace(has_single_row_tiles=1, intermediate_storage=storage)
    with emit_if(length <= _MAX_COPIED_LENGTH):
        copies = {
            name: _copy_padded(view, length, cpu.get_lane_count(bits))
            for name, view in arrays.items()
            if not view.is_output
        }
        InnerEmitter(graph, bits, config, task._replace(arrays=arrays | copies)).emit()
    with emit_if(length > _MAX_COPIED_LENGTH):
        InnerEmitter(graph, bits, config._replace(overlaps_tail=1), task).emit()


def _copy_padded(row: TileView, length: Value, lanes: int) -> TileView:
    itemsize = row.storage.itemsize
    copy = Pointer.allocate(_MAX_COPIED_LENGTH * itemsize)
    for first in emit_loop(0, length, lanes):
        sources = [row.start + minimum(first + i, length - 1) * itemsize for i in range(lanes)]
        target = copy + first * itemsize
        target.store(build_vector([source.load(False, 8 * itemsize) for source in sources]))
    return row._replace(start=copy, is_padded=True)
