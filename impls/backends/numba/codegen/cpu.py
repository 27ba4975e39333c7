"""The CPU to compile for, which NUMBA_CPU_NAME and NUMBA_CPU_FEATURES can override."""

import os
from pathlib import Path

import llvmlite.binding as llvm

from impls.backends.numba.codegen.settings import read_settings


def _detect_features() -> str:
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot detect them on this platform
        return ""
    if os.environ.get("NUMBA_ENABLE_AVX") == "0":
        features.update({name: False for name in features if name.startswith("avx")})
    return features.flatten()


_settings = read_settings()
TARGET: tuple[str, str, str] = (
    llvm.get_process_triple(),
    llvm.get_host_cpu_name() if _settings.cpu_name is None else _settings.cpu_name,
    _detect_features() if _settings.cpu_features is None else _settings.cpu_features,
)
"""The LLVM triple, CPU name and feature string."""
_triple, _, _features = TARGET
_FEATURES = {feature[1:] for feature in _features.split(",") if feature.startswith("+")}
_IS_ARM = _triple.startswith(("aarch64", "arm64"))

VECTOR_BYTES = 64 if "avx512f" in _FEATURES else 32 if "avx" in _FEATURES else 16
VECTOR_REGISTERS = 32 if _IS_ARM or VECTOR_BYTES == 64 else 16
HAS_FMA = _IS_ARM or "fma" in _FEATURES
HAS_FAST_GATHER = VECTOR_BYTES == 64
HAS_FLOAT16_CONVERSION = _IS_ARM or "f16c" in _FEATURES
NEEDS_COMPRESS_TABLE = VECTOR_BYTES == 32 and "avx2" in _FEATURES
"""AVX2 has no compress instruction, and LLVM would emulate one lane by lane."""


def get_lane_count(bits: int) -> int:
    """Return how many numbers of `bits` bits fit in one SIMD register."""
    return VECTOR_BYTES * 8 // bits


def _read_cache_size(index: int, default: int) -> int:
    try:
        size = Path(f"/sys/devices/system/cpu/cpu0/cache/index{index}/size").read_text()
    except OSError:  # only Linux has this file
        return default
    return int(size.strip().rstrip("K")) * 1024 or default


CACHE_LINE = 64
L1_BYTES = _read_cache_size(0, default=2**15)
L2_BYTES = _read_cache_size(2, default=2**20)
L3_BYTES = _read_cache_size(3, default=2**25)
