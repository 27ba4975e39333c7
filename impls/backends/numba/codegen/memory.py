"""Scalar and vector loads and stores. A masked access touches no byte outside its set lanes.

Python and generated code share data as records: named tuples of 64-bit words. A record class that
both sides use is generic in `Word`, which is `int` in Python and `Value` in generated code.
"""

from collections.abc import Iterable
from typing import Protocol

from llvmlite import ir

from impls.backends.numba.codegen import cpu
from impls.backends.numba.codegen.control_flow import allocate_stack_slot
from impls.backends.numba.codegen.values import (
    INDEX,
    Value,
    ValueLike,
    broadcast_lanes,
    build_vector,
    call_intrinsic,
    count_avx_registers,
    extract_lane,
    get_builder,
    make_iota,
    make_numeric_type,
    make_opaque_vector,
    to_index,
    to_llvm,
    to_type_suffix,
)

_BYTE = ir.IntType(8)
_INT32 = ir.IntType(32)


class Record(Protocol):
    """A named tuple of words."""

    @property
    def _fields(self) -> tuple[str, ...]: ...


class Pointer:
    """A byte address. With a `stride`, lane i of a vector access is at `address + i * stride`."""

    def __init__(self, llvm: ir.Value, stride: Value | None = None) -> None:
        self._llvm = llvm
        self._stride = stride

    @classmethod
    def from_address(cls, address: Value) -> Pointer:
        return cls(get_builder().inttoptr(address.llvm, _BYTE.as_pointer()))

    @classmethod
    def allocate(cls, size: int, zeroed: bool = False) -> Pointer:
        """Allocate `size` bytes on the stack. `zeroed` clears them once, on function entry."""
        slot = allocate_stack_slot(ir.ArrayType(_BYTE, size))
        slot.align = 64
        with get_builder().goto_entry_block():
            start = cls(get_builder().bitcast(slot, _BYTE.as_pointer()))
            if zeroed:
                start.clear(size)
        return start

    @classmethod
    def from_words(cls, *words: Value) -> Pointer:
        """Copy `words` to a new array on the stack."""
        start = cls.allocate(8 * len(words))
        start.store_words(words)
        return start

    def to_address(self) -> Value:
        return Value(get_builder().ptrtoint(self._llvm, INDEX))

    def __add__(self, offset: ValueLike) -> Pointer:
        return Pointer(get_builder().gep(self._llvm, [to_index(offset).llvm]))

    def to_strided(self, stride: Value) -> Pointer:
        return Pointer(self._llvm, stride)

    def load_word(self, index: ValueLike = 0) -> Value:
        """Load element `index` of the int64 array that starts here."""
        return (self + index * 8).load(False, 64)

    def store_words(self, words: Iterable[ValueLike]) -> None:
        for index, word in enumerate(words):
            (self + 8 * index).store(word if isinstance(word, Value) else to_index(word))

    def load_record[R: Record](self, record_type: type[R], index: ValueLike = 0) -> R:
        """Load element `index` of the record array that starts here. LLVM drops unused loads."""
        size = len(_get_field_names(record_type))
        return record_type(*map((self + index * 8 * size).load_word, range(size)))

    def get_field(self, record_type: type[Record], name: str) -> Pointer:
        """Return the address of a field of the record that starts here."""
        return self + 8 * _get_field_names(record_type).index(name)

    def swap_atomic(self, word: ValueLike) -> Value:
        """Store `word`, and return the previous value."""
        return self._update_atomic("xchg", word)

    def add_atomic(self, word: ValueLike) -> Value:
        """Add `word`, and return the previous value."""
        return self._update_atomic("add", word)

    def _update_atomic(self, operation: str, word: ValueLike) -> Value:
        operands = (self._to_typed(INDEX), to_index(word).llvm)
        return Value(get_builder().atomic_rmw(operation, *operands, "acq_rel"))

    def load_atomic(self) -> Value:
        """Load a word with acquire ordering."""
        return Value(get_builder().load_atomic(self._to_typed(INDEX), "acquire", 8, typ=INDEX))

    def _split_into_lanes(self, lanes: int, mask: Value | None) -> list[Pointer]:
        """Return each lane's address if scalar accesses are faster than a gather or a scatter."""
        if self._stride is None or mask is not None or cpu.HAS_FAST_GATHER:
            return []
        return [Pointer(self._llvm) + self._stride * lane for lane in range(lanes)]

    def _to_typed(self, value_type: ir.Type) -> ir.Value:
        """Return a pointer to `value_type`, or a vector of pointers if there is a stride."""
        if self._stride is None:
            return get_builder().bitcast(self._llvm, value_type.as_pointer())
        addresses = make_iota(value_type.count, 64) * self._stride + self.to_address()
        pointers_type = ir.VectorType(value_type.element.as_pointer(), value_type.count)
        return get_builder().inttoptr(addresses.llvm, pointers_type)

    def load(self, is_float: bool, bits: int, lanes: int = 0, mask: Value | None = None) -> Value:
        """Lanes that are not set in `mask` read as 0."""
        value_type = make_numeric_type(is_float, bits, lanes)
        if pointers := self._split_into_lanes(lanes, mask):
            return build_vector([pointer.load(is_float, bits) for pointer in pointers])
        source = self._to_typed(value_type)
        if mask is None and self._stride is None:
            return Value(get_builder().load(source, align=1))
        operation = "load" if self._stride is None else "gather"
        name = f"masked.{operation}.{to_type_suffix(value_type)}.{to_type_suffix(source.type)}"
        operands = (source, _INT32(1), _to_llvm_mask(mask, lanes), ir.Constant(value_type, None))
        return Value(call_intrinsic(name, value_type, *operands))

    def store(self, value: Value, mask: Value | None = None) -> None:
        value_type = value.llvm.type
        if pointers := self._split_into_lanes(value.lanes, mask):
            for lane, pointer in enumerate(pointers):
                pointer.store(extract_lane(value, lane))
            return
        target = self._to_typed(value_type)
        if mask is None and self._stride is None:
            if isinstance(value.llvm, ir.SelectInstr) and count_avx_registers(value) == 1:
                # LLVM would turn a load, a select and a store into a much slower masked store.
                value = make_opaque_vector(value)
            get_builder().store(value.llvm, target, align=1)
            return
        operation = "store" if self._stride is None else "scatter"
        name = f"masked.{operation}.{to_type_suffix(value_type)}.{to_type_suffix(target.type)}"
        operands = (value.llvm, target, _INT32(1), _to_llvm_mask(mask, value.lanes))
        call_intrinsic(name, ir.VoidType(), *operands)

    def store_nontemporal(self, value: Value) -> None:
        """Store without filling the cache. The address must be a multiple of the vector's size."""
        builder, alignment = get_builder(), value.lanes * value.bits // 8
        store = builder.store(value.llvm, self._to_typed(value.llvm.type), alignment)
        store.set_metadata("nontemporal", builder.module.add_metadata([_INT32(1)]))

    def prefetch(self) -> None:
        """Prefetch this cache line into L2. An invalid address does not fault."""
        for_reading, into_l2, as_data = _INT32(0), _INT32(2), _INT32(1)
        call_intrinsic("prefetch.p0", ir.VoidType(), self._llvm, for_reading, into_l2, as_data)

    def copy_from(self, source: Pointer, size: ValueLike) -> None:
        operands = (self._llvm, source._llvm, to_index(size).llvm, ir.IntType(1)(0))
        call_intrinsic("memcpy.p0.p0.i64", ir.VoidType(), *operands)

    def clear(self, size: ValueLike) -> None:
        operands = (self._llvm, _BYTE(0), to_index(size).llvm, ir.IntType(1)(0))
        call_intrinsic("memset.p0.i64", ir.VoidType(), *operands)


def load_record_at[R: Record](address: Value, record_type: type[R], index: ValueLike = 0) -> R:
    return Pointer.from_address(address).load_record(record_type, index)


def emit_store_fence() -> None:
    """Make earlier non-temporal stores visible to other threads."""
    get_builder().fence("seq_cst")


def _get_field_names(record_type: type[Record]) -> tuple[str, ...]:
    return vars(record_type)["_fields"]


def _to_llvm_mask(mask: Value | None, lanes: int) -> ir.Value:
    if mask is None:
        return to_llvm(1, make_numeric_type(False, 1, lanes))
    return broadcast_lanes(mask, lanes).llvm
