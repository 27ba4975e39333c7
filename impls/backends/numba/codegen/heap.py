"""Allocates heap memory in generated code."""

import mmap

from impls.backends.numba.codegen.control_flow import emit_c_call, emit_if
from impls.backends.numba.codegen.values import Value

_MIN_HUGE_PAGE_BYTES = 2**22


def allocate_bytes(size: Value) -> Value:
    """Return an address for `free_bytes`, or 0 if out of memory. tracemalloc sees the block."""
    address = emit_c_call("PyMem_RawMalloc", size)
    with emit_if(address != 0):
        enable_huge_pages(address, size)
    return address


def free_bytes(address: Value) -> None:
    emit_c_call("PyMem_RawFree", address)


def enable_huge_pages(address: Value, size: Value) -> None:
    """As NumPy does. A large block is mapped anew, and small-page faults would dominate its use."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with emit_if(size >= _MIN_HUGE_PAGE_BYTES):
            first_page = (address + mmap.PAGESIZE - 1) & -mmap.PAGESIZE
            length = (address + size - first_page) & -mmap.PAGESIZE
            emit_c_call("madvise", first_page, length, mmap.MADV_HUGEPAGE)
