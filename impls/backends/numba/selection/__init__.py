"""Kernels that select elements of a row, which passes of reductions cannot express.

Each is written for two schedules: one long row at a time, and one short row per lane.
"""

from impls.backends.numba.kernels.config import Schedule
from impls.backends.numba.selection.base import SelectionEmitter
from impls.backends.numba.selection.sampling import (
    LongRowMasker,
    LongRowSampler,
    ShortRowMasker,
    ShortRowSampler,
)
from impls.backends.numba.selection.top_k import LongRowTopK, ShortRowTopK

SELECTION_EMITTERS: dict[tuple[str, int], type[SelectionEmitter]] = {
    ("sample", Schedule.INNER): LongRowSampler,
    ("sample", Schedule.TRANSPOSED): ShortRowSampler,
    ("sampling_mask", Schedule.INNER): LongRowMasker,
    ("sampling_mask", Schedule.TRANSPOSED): ShortRowMasker,
    ("top_log_probs", Schedule.INNER): LongRowTopK,
    ("top_log_probs", Schedule.TRANSPOSED): ShortRowTopK,
}
