"""Scalars and SIMD vectors with Python's operators, each of which emits one LLVM instruction.

Scalars and Python numbers broadcast against vectors. No instruction has fast-math flags, so LLVM
neither reorders nor fuses arithmetic: NaN and infinity propagate, and results are reproducible.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from enum import IntEnum
from functools import lru_cache, wraps
from typing import cast

from llvmlite import ir

from impls.backends.numba.codegen import cpu

type ValueLike = Value | float

INDEX = ir.IntType(64)
"""The type of a word: an index, a size or an address."""
_FLOAT_TYPES = {32: ir.FloatType(), 64: ir.DoubleType()}
_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")


def get_builder() -> ir.IRBuilder:
    return _builder.get()


@contextmanager
def use_builder(builder: ir.IRBuilder) -> Iterator[None]:
    """Make operations on values emit their instructions through `builder`."""
    token = _builder.set(builder)
    try:
        yield
    finally:
        _builder.reset(token)


class Value:
    """A scalar or a vector that is known only when the generated code runs."""

    def __init__(self, llvm: ir.Value) -> None:
        self.llvm = llvm

    @property
    def lanes(self) -> int:
        """The vector's length, or 0 for a scalar."""
        return getattr(self.llvm.type, "count", 0)

    @property
    def bits(self) -> int:
        """The width of one lane."""
        scalar_type = _get_scalar_type(self.llvm.type)
        if isinstance(scalar_type, ir.IntType):
            return scalar_type.width
        return 32 if scalar_type == _FLOAT_TYPES[32] else 64

    @property
    def is_float(self) -> bool:
        return not isinstance(_get_scalar_type(self.llvm.type), ir.IntType)

    def __add__(self, other: ValueLike) -> Value:
        return _emit_binary("fadd", "add", self, other)

    def __sub__(self, other: ValueLike) -> Value:
        return _emit_binary("fsub", "sub", self, other)

    def __rsub__(self, other: ValueLike) -> Value:
        return _emit_binary("fsub", "sub", other, self)

    def __mul__(self, other: ValueLike) -> Value:
        return _emit_binary("fmul", "mul", self, other)

    def __truediv__(self, other: ValueLike) -> Value:
        return _emit_binary("fdiv", "", self, other)

    def __rtruediv__(self, other: ValueLike) -> Value:
        return _emit_binary("fdiv", "", other, self)

    def __rfloordiv__(self, other: ValueLike) -> Value:
        return _emit_binary("", "udiv", other, self)

    def __floordiv__(self, other: ValueLike) -> Value:
        return _emit_binary("", "udiv", self, other)

    def __mod__(self, other: ValueLike) -> Value:
        return _emit_binary("", "urem", self, other)

    def __and__(self, other: ValueLike) -> Value:
        return _emit_binary("", "and_", self, other)

    def __or__(self, other: ValueLike) -> Value:
        return _emit_binary("", "or_", self, other)

    def __lshift__(self, other: ValueLike) -> Value:
        return _emit_binary("", "shl", self, other)

    def __rshift__(self, other: ValueLike) -> Value:
        return _emit_binary("", "lshr", self, other)

    def __invert__(self) -> Value:
        return _emit_binary("", "xor", self, -1)

    def __neg__(self) -> Value:
        return -0.0 - self

    def __abs__(self) -> Value:
        return _emit_elementwise("fabs", self)

    def __lt__(self, other: ValueLike) -> Value:
        return _emit_comparison("<", self, other)

    def __le__(self, other: ValueLike) -> Value:
        return _emit_comparison("<=", self, other)

    def __gt__(self, other: ValueLike) -> Value:
        return _emit_comparison(">", self, other)

    def __ge__(self, other: ValueLike) -> Value:
        return _emit_comparison(">=", self, other)

    def __eq__(self, other: ValueLike) -> Value:  # type: ignore[override]
        return _emit_comparison("==", self, other)

    def __ne__(self, other: ValueLike) -> Value:  # type: ignore[override]
        return _emit_comparison("!=", self, other)

    def __bool__(self) -> bool:
        raise TypeError("a Value has no truth value until the kernel runs: use select or emit_if")

    __radd__ = __add__
    __rmul__ = __mul__
    __hash__ = object.__hash__


class Scope(IntEnum):
    """How often a value varies: once per call, per row or per element."""

    CALL = 0
    ROW = 1
    ELEMENT = 2


class Node(Value):
    """A traced `function(*arguments)`, which a schedule evaluates wherever it needs the result."""

    def __init__(
        self, scope: Scope, function: Callable[..., Value] | None = None, *arguments: object
    ) -> None:
        self.scope = scope
        self.function = function
        self.arguments = arguments

    def apply(self, evaluate: Callable[[Node], Value]) -> Value:
        """Emit this node's function, with `evaluate` supplying the arguments that are nodes."""
        assert self.function
        return self.function(*[evaluate(a) if isinstance(a, Node) else a for a in self.arguments])


def get_scope(*values: object) -> Scope:
    """Return the scope of a function of `values`."""
    return max((value.scope for value in values if isinstance(value, Node)), default=Scope.CALL)


def make_traceable[Function: Callable[..., Value]](function: Function) -> Function:
    """Wrap `function` to return a `Node` while a kernel is traced, when no builder is active."""

    @wraps(function)
    def wrapper(*arguments: object) -> Value:
        if _builder.get(None) is None:
            return Node(get_scope(*arguments), function, *arguments)
        return function(*arguments)

    return cast(Function, wrapper)


def _get_scalar_type(llvm_type: ir.Type) -> ir.Type:
    return llvm_type.element if isinstance(llvm_type, ir.VectorType) else llvm_type


def _make_vector_type(scalar_type: ir.Type, lanes: int) -> ir.Type:
    return ir.VectorType(scalar_type, lanes) if lanes else scalar_type


def make_numeric_type(is_float: bool, bits: int, lanes: int = 0) -> ir.Type:
    return _make_vector_type(_FLOAT_TYPES[bits] if is_float else ir.IntType(bits), lanes)


class _SplatConstant(ir.Constant):
    """A constant vector whose IR text names its value once instead of once per lane."""

    def _get_reference(self) -> str:
        return f"splat ({self.constant[0]})"


def to_llvm(value: ValueLike, llvm_type: ir.Type) -> ir.Value:
    """Return `value` as an LLVM value of `llvm_type`, broadcast if that is a vector type."""
    scalar_type = _get_scalar_type(llvm_type)
    scalar = value.llvm if isinstance(value, Value) else ir.Constant(scalar_type, value)
    if scalar.type == llvm_type:
        return scalar
    if isinstance(scalar, ir.Constant):
        return _SplatConstant(llvm_type, scalar)
    builder, int32 = get_builder(), ir.IntType(32)
    first_lane = builder.insert_element(ir.Constant(llvm_type, ir.Undefined), scalar, int32(0))
    zeros = ir.Constant(ir.VectorType(int32, llvm_type.count), None)
    return builder.shuffle_vector(first_lane, first_lane, zeros)


def make_float(number: float, bits: int, lanes: int = 0) -> Value:
    return Value(to_llvm(float(number), make_numeric_type(True, bits, lanes)))


def make_integer(number: int, bits: int) -> Value:
    return Value(to_llvm(number, make_numeric_type(False, bits)))


def to_index(value: ValueLike) -> Value:
    return Value(to_llvm(value, INDEX))


def make_iota(lanes: int, bits: int) -> Value:
    """Return the integer vector `[0, 1, ..., lanes - 1]`."""
    return Value(ir.Constant(make_numeric_type(False, bits, lanes), list(range(lanes))))


def make_prefix_mask(count: Value, lanes: int, bits: int) -> Value:
    """Return a mask whose first `count` lanes are set. `count` must fit in `bits` bits."""
    return make_iota(lanes, bits) < cast_width(count, bits)


def pin_constant(number: float, bits: int) -> Value:
    """Return a float that LLVM cannot constant-fold, and so does not reload in every iteration."""
    return _pin_in_function(get_builder(), number, bits)


@lru_cache(maxsize=64)
def _pin_in_function(builder: ir.IRBuilder, number: float, bits: int) -> Value:
    with builder.goto_entry_block():
        return reinterpret_bits(make_opaque(reinterpret_bits(make_float(number, bits))))


def make_opaque(integer: Value) -> Value:
    """Pass `integer` through an empty inline assembly block, which the optimizer cannot analyze."""
    signature = ir.FunctionType(integer.llvm.type, [integer.llvm.type])
    return Value(get_builder().asm(signature, "", "=r,0", [integer.llvm], False))


def count_avx_registers(vector: Value) -> int:
    """Return how many whole AVX registers `vector` fills, or 0 for another instruction set."""
    return vector.lanes * vector.bits // 256 if cpu.VECTOR_BYTES == 32 else 0


def make_opaque_vector(vector: Value) -> Value:
    """Pass all AVX registers of `vector` through one empty inline assembly block."""
    parts = [part.llvm for part in split_vector(vector, cpu.get_lane_count(vector.bits))]
    types, indices, builder = [part.type for part in parts], range(len(parts)), get_builder()
    constraints = ",".join(["=x"] * len(parts) + [*map(str, indices)])
    signature = ir.FunctionType(ir.LiteralStructType(types) if parts[1:] else types[0], types)
    result = builder.asm(signature, "", constraints, parts, False)
    results = [builder.extract_value(result, index) for index in indices] if parts[1:] else [result]
    return concatenate_vectors([*map(Value, results)])


def broadcast_lanes(value: Value, lanes: int) -> Value:
    return Value(to_llvm(value, _make_vector_type(_get_scalar_type(value.llvm.type), lanes)))


def _to_common_type(*operands: ValueLike, lanes: int = 0) -> list[ir.Value]:
    """Convert `operands` to the first `Value`'s scalar type and the largest lane count."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    lanes = max(lanes, *(value.lanes for value in values))
    common_type = _make_vector_type(_get_scalar_type(values[0].llvm.type), lanes)
    return [to_llvm(operand, common_type) for operand in operands]


@make_traceable
def _emit_binary(float_opcode: str, integer_opcode: str, a: ValueLike, b: ValueLike) -> Value:
    left, right = _to_common_type(a, b)
    opcode = float_opcode if Value(left).is_float else integer_opcode
    return Value(getattr(get_builder(), opcode)(left, right))


@make_traceable
def _emit_comparison(operator: str, a: ValueLike, b: ValueLike) -> Value:
    left, right = _to_common_type(a, b)
    builder = get_builder()
    if not Value(left).is_float:
        return Value(builder.icmp_signed(operator, left, right))
    compare = builder.fcmp_unordered if operator == "!=" else builder.fcmp_ordered
    return Value(compare(operator, left, right))


def to_type_suffix(llvm_type: ir.Type) -> str:
    """Return `llvm_type` as it is spelled in the name of an overloaded intrinsic: `v8f32`."""
    if isinstance(llvm_type, ir.VectorType):
        return f"v{llvm_type.count}{to_type_suffix(llvm_type.element)}"
    return "p0" if isinstance(llvm_type, ir.PointerType) else llvm_type.intrinsic_name


def call_intrinsic(name: str, result_type: ir.Type, *arguments: ir.Value) -> ir.Value:
    module = get_builder().module
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    callee = module.globals.get(f"llvm.{name}") or ir.Function(module, signature, f"llvm.{name}")
    return get_builder().call(callee, arguments)


@make_traceable
def _emit_elementwise(intrinsic: str, *operands: ValueLike) -> Value:
    arguments = _to_common_type(*operands)
    result_type = arguments[0].type
    name = f"{intrinsic}.{to_type_suffix(result_type)}"
    return Value(call_intrinsic(name, result_type, *arguments))


def fma(a: ValueLike, b: ValueLike, c: ValueLike) -> Value:
    """Return `a * b + c`, with a single rounding if the CPU has the instruction."""
    if cpu.HAS_FMA:
        return _emit_elementwise("fma", a, b, c)
    return _emit_binary("fadd", "", _emit_binary("fmul", "", a, b), c)


@make_traceable
def select(condition: Value, if_true: ValueLike, if_false: ValueLike) -> Value:
    """LLVM's `select`, which is `np.where` on lanes."""
    choices = _to_common_type(if_true, if_false, lanes=condition.lanes)
    return Value(get_builder().select(condition.llvm, *choices))


@make_traceable
def maximum(a: ValueLike, b: Value) -> Value:
    """Return the larger value, or `b` if either is NaN. That is one instruction on x86."""
    return select(b < a, a, b)


@make_traceable
def minimum(a: ValueLike, b: Value) -> Value:
    """Return the smaller value, or `b` if either is NaN."""
    return select(b > a, a, b)


def pack_mask(mask: Value) -> Value:
    """Return an integer whose bit i is lane i of `mask`."""
    return Value(get_builder().bitcast(mask.llvm, ir.IntType(mask.lanes)))


def has_true_lane(mask: Value) -> Value:
    return pack_mask(mask) != 0 if mask.lanes else mask


def count_true_lanes(mask: Value) -> Value:
    return _emit_elementwise("ctpop", cast_width(pack_mask(mask), 64, False))


def reduce_lanes(combine: Callable[[Value, Value], Value], vector: Value) -> Value:
    """Reduce `vector`, whose length is a power of two, to a scalar."""
    while vector.lanes > 1:
        vector = combine(*split_vector(vector, vector.lanes // 2))
    return extract_lane(vector, 0)


def build_vector(scalars: Sequence[Value]) -> Value:
    vector = ir.Constant(_make_vector_type(scalars[0].llvm.type, len(scalars)), ir.Undefined)
    for lane, scalar in enumerate(scalars):
        vector = get_builder().insert_element(vector, scalar.llvm, INDEX(lane))
    return Value(vector)


def extract_lane(vector: Value, lane: ValueLike) -> Value:
    return Value(get_builder().extract_element(vector.llvm, to_index(lane).llvm))


@make_traceable
def cast_width(value: Value, bits: int, signed: bool = True) -> Value:
    """Convert floats to floats, or integers to integers, of `bits` bits."""
    if bits == value.bits:
        return value
    builder = get_builder()
    widen = builder.fpext if value.is_float else builder.sext if signed else builder.zext
    narrow = builder.fptrunc if value.is_float else builder.trunc
    convert = widen if bits > value.bits else narrow
    return Value(convert(value.llvm, make_numeric_type(value.is_float, bits, value.lanes)))


@make_traceable
def reinterpret_bits(value: Value) -> Value:
    """Bitcast floats to integers of the same width, or integers to floats."""
    result_type = make_numeric_type(not value.is_float, value.bits, value.lanes)
    return Value(get_builder().bitcast(value.llvm, result_type))


def to_float(integers: Value) -> Value:
    result_type = make_numeric_type(True, integers.bits, integers.lanes)
    return Value(get_builder().sitofp(integers.llvm, result_type))


def to_integer(floats: Value) -> Value:
    result_type = make_numeric_type(False, floats.bits, floats.lanes)
    return Value(get_builder().fptosi(floats.llvm, result_type))


def is_integral(floats: Value) -> Value:
    """Test non-negative float64 values for being integers. From 2^52 on, some are missed."""
    return (floats + 2.0**52) - 2.0**52 == floats


def from_float16(raw: Value) -> Value:
    """Convert the bit patterns of float16 values, as 16-bit integers, to float32."""
    half = get_builder().bitcast(raw.llvm, _make_vector_type(ir.HalfType(), raw.lanes))
    return Value(get_builder().fpext(half, make_numeric_type(True, 32, raw.lanes)))


def to_float16(value: Value) -> Value:
    """Round to float16, and return the bit patterns as 16-bit integers."""
    half = get_builder().fptrunc(value.llvm, _make_vector_type(ir.HalfType(), value.lanes))
    return Value(get_builder().bitcast(half, make_numeric_type(False, 16, value.lanes)))


def shuffle_lanes(a: Value, b: Value, indices: Sequence[int]) -> Value:
    """Return the lanes at `indices` in the concatenation of `a` and `b`."""
    mask = ir.Constant(make_numeric_type(False, 32, len(indices)), list(indices))
    return Value(get_builder().shuffle_vector(a.llvm, b.llvm, mask))


def split_vector(vector: Value, lanes: int) -> list[Value]:
    """Split `vector` into consecutive vectors of `lanes` lanes."""
    if vector.lanes == lanes:
        return [vector]
    starts = range(0, vector.lanes, lanes)
    return [shuffle_lanes(vector, vector, range(start, start + lanes)) for start in starts]


def reduce_pairwise(combine: Callable[[Value, Value], Value], values: Sequence[Value]) -> Value:
    """Reduce `values` as a balanced binary tree."""
    if len(values) == 1:
        return values[0]
    half = (len(values) + 1) // 2
    return combine(reduce_pairwise(combine, values[:half]), reduce_pairwise(combine, values[half:]))


def sum_pairwise(values: Sequence[Value]) -> Value:
    return reduce_pairwise(Value.__add__, values)


def concatenate_vectors(vectors: Sequence[Value]) -> Value:
    """`vectors` must have equal lengths, and their count must be a power of two."""
    return reduce_pairwise(lambda a, b: shuffle_lanes(a, b, range(2 * a.lanes)), vectors)


def transpose_blocks(vectors: list[Value]) -> list[Value]:
    """Transpose each k x k block that k `vectors` hold in k consecutive lanes."""
    size, lanes = len(vectors), vectors[0].lanes
    half = size // 2
    low = [lane - lane % size + lane % size // 2 + lanes * (lane % 2) for lane in range(lanes)]
    high = [lane + half for lane in low]
    for _ in range(size.bit_length() - 1):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [shuffle_lanes(a, b, indices) for a, b in pairs for indices in (low, high)]
    return vectors


def divide_ceil(total: Value, divisor: ValueLike) -> Value:
    return (total + divisor - 1) // divisor
