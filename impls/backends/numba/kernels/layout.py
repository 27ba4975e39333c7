"""The parts of a kernel's argument block that Python needs, even if it generates no code."""

from typing import NamedTuple

from impls.core.spec import Operand, OpSpec

MAX_ARRAYS = 8
"""The planner holds one stride per array in the lanes of one vector."""
MAX_OPERANDS = 16


def order_operands(spec: OpSpec) -> list[Operand]:
    """Return the operands as machine code indexes them: input arrays, outputs, then scalars."""
    return sorted(spec.inputs + spec.outputs, key=lambda operand: not operand.is_array)


class LaunchConfig[Word](NamedTuple):
    """How a call is divided into tasks.

    Along the inner batch axis, consecutive rows are one stride apart in every array. A tile is a
    run of such rows. A task is a tile or, if rows are split, one split of each row of a tile.
    """

    config_key: Word
    """The encoded `KernelConfig`."""
    element_count: Word
    row_count: Word
    task_count: Word
    max_workers: Word
    dimension_count: Word
    tile_rows: Word
    inner_tile_count: Word
    """The number of tiles along the inner batch axis."""
    split_count: Word
    split_length: Word
    workspace_stride: Word
    """The workspace bytes for each task if rows are split, and otherwise for each worker."""


LAUNCH_CONFIG_WORDS = len(LaunchConfig._fields)
