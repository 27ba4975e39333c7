"""Scans and renumbers unsorted ids, in linear time."""

from impls.backends.numba.codegen import cpu
from impls.backends.numba.codegen.control_flow import Variable, emit_if, emit_loop, emit_while
from impls.backends.numba.codegen.memory import Pointer
from impls.backends.numba.codegen.storage import StorageType
from impls.backends.numba.codegen.values import (
    Value,
    broadcast_lanes,
    call_intrinsic,
    cast_width,
    make_integer,
    reduce_lanes,
    select,
    to_index,
    to_type_suffix,
)
from impls.backends.numba.segments.call import IntegerArray, allocate_workspace

_HASH_MULTIPLIER = 0x9E3779B97F4A7C15 - 2**64
_SCAN_VECTORS = 4
"""Independent maxima, which hide the latency of a 64-bit comparison."""


def _select_unsigned_max(a: Value, b: Value) -> Value:
    name = f"umax.{to_type_suffix(a.llvm.type)}"
    return Value(call_intrinsic(name, a.llvm.type, a.llvm, b.llvm))


def find_unsigned_max(address: Value, count: Value, bits: int, bit_mask: int = -1) -> Value:
    """Return the maximum of `element & bit_mask` over unsigned integers of `bits` bits."""
    lanes, start = _SCAN_VECTORS * cpu.get_lane_count(max(32, bits)), Pointer.from_address(address)
    maxima = Variable(broadcast_lanes(make_integer(0, bits), lanes))
    for index in emit_loop(0, count & -lanes, lanes):
        vector = (start + index * (bits // 8)).load(False, bits, lanes)
        maxima.set(_select_unsigned_max(maxima.get(), vector & bit_mask))
    result = Variable(reduce_lanes(_select_unsigned_max, maxima.get()))
    for index in emit_loop(count & -lanes, count):
        element = (start + index * (bits // 8)).load(False, bits)
        result.set(_select_unsigned_max(result.get(), element & bit_mask))
    return cast_width(result.get(), 64, False)


def renumber_ids(ids: IntegerArray, length: Value, numbers: IntegerArray) -> Value:
    """Store consecutive ids for the same segments in `numbers`, and return their count."""
    hash_bits, count = Variable(to_index(1)), Variable(to_index(0))
    with emit_while(lambda: (to_index(1) << hash_bits.get()) <= length * 5 // 4):
        hash_bits.set(hash_bits.get() + 1)
    slot_count, is_short = to_index(1) << hash_bits.get(), length < 2**31 - 1
    for bits, condition in ((32, is_short), (64, ~is_short)):
        with emit_if(condition), allocate_workspace(slot_count * (bits // 8)) as address:
            # A slot holds 1 plus the index of the first element that has its id, or 0.
            table = IntegerArray(address, StorageType(f"int{bits}", bits))
            Pointer.from_address(address).clear(slot_count * (bits // 8))
            for index in emit_loop(0, length):
                slot = _find_slot(ids, index, table, hash_bits.get())
                with emit_if(table.load(slot) == 0):
                    table.store(slot, index + 1)
                    numbers.store(index, count.get())
                    count.set(count.get() + 1)
                numbers.store(index, numbers.load(table.load(slot) - 1))
    return count.get()


def _find_slot(ids: IntegerArray, index: Value, table: IntegerArray, hash_bits: Value) -> Value:
    """Probe linearly for the slot that has the id at `index`, or is empty."""
    slot = Variable(ids.load(index) * _HASH_MULTIPLIER >> (64 - hash_bits))

    def has_other_id() -> Value:
        owner = table.load(slot.get())
        return ids.load(select(owner == 0, index, owner - 1)) != ids.load(index)

    with emit_while(has_other_id):
        slot.set((slot.get() + 1) & ((to_index(1) << hash_bits) - 1))
    return slot.get()
