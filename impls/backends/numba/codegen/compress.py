"""Vector compression: moves the lanes that a mask selects to the front of a vector."""

from llvmlite import ir

from impls.backends.numba.codegen import cpu
from impls.backends.numba.codegen.values import (
    INDEX,
    Value,
    call_intrinsic,
    cast_width,
    get_builder,
    make_numeric_type,
    pack_mask,
    to_type_suffix,
)

_AVX2_WORDS = 8
"""The number of 32-bit words in an AVX2 register."""


def compress_lanes(values: Value, mask: Value) -> Value:
    """Return the lanes of `values` where `mask` is set, in order, followed by undefined lanes."""
    vector_type = values.llvm.type
    if cpu.NEEDS_COMPRESS_TABLE and values.lanes * values.bits == 32 * _AVX2_WORDS:
        return _compress_by_permutation(values, mask)
    name = f"experimental.vector.compress.{to_type_suffix(vector_type)}"
    passthrough = ir.Constant(vector_type, ir.Undefined)
    return Value(call_intrinsic(name, vector_type, values.llvm, mask.llvm, passthrough))


def _compress_by_permutation(values: Value, mask: Value) -> Value:
    builder, words_type = get_builder(), make_numeric_type(False, 32, _AVX2_WORDS)
    table = _get_permutation_table(mask.lanes)
    address = builder.gep(table, [INDEX(0), cast_width(pack_mask(mask), 64, False).llvm])
    indices = builder.zext(builder.load(address), words_type)
    words = builder.bitcast(values.llvm, words_type)
    permuted = call_intrinsic("x86.avx2.permd", words_type, words, indices)
    return Value(builder.bitcast(permuted, values.llvm.type))


def _get_permutation_table(lanes: int) -> ir.GlobalVariable:
    """Return a table with, for each mask, the word indices of its set lanes and then the others."""
    module, name = get_builder().module, f"compress_table_{lanes}"
    if name not in module.globals:
        row_type, words_per_lane = make_numeric_type(False, 8, _AVX2_WORDS), _AVX2_WORDS // lanes
        permutations = [
            row_type(sorted(range(_AVX2_WORDS), key=lambda i: not mask >> i // words_per_lane & 1))
            for mask in range(2**lanes)
        ]
        table = ir.GlobalVariable(module, ir.ArrayType(row_type, len(permutations)), name)
        table.initializer = ir.Constant(table.value_type, permutations)
        table.linkage, table.global_constant = "private", True
    return module.globals[name]
