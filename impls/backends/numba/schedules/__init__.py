"""Schedules: ways to map SIMD lanes to the elements of rows. Each can compile any kernel graph."""

from impls.backends.numba.kernels.config import Schedule
from impls.backends.numba.schedules.base import ScheduleEmitter
from impls.backends.numba.schedules.inner import InnerEmitter
from impls.backends.numba.schedules.outer import OuterEmitter
from impls.backends.numba.schedules.transposed import TransposedEmitter
from impls.backends.numba.schedules.unrolled_inner import UnrolledInnerEmitter
from impls.backends.numba.schedules.unrolled_outer import UnrolledOuterEmitter

SCHEDULE_EMITTERS: dict[int, type[ScheduleEmitter]] = {
    Schedule.INNER: InnerEmitter,
    Schedule.OUTER: OuterEmitter,
    Schedule.TRANSPOSED: TransposedEmitter,
    Schedule.UNROLLED_INNER: UnrolledInnerEmitter,
    Schedule.UNROLLED_OUTER: UnrolledOuterEmitter,
}
