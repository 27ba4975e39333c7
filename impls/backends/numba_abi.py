"""The interface between a caller's `@njit` code and the numba backend.

The caller's code may come from numba's cache, compiled against an earlier release. So it contains
no address and no arithmetic, and this interface must never change:

- The caller passes an array of 64-bit words: one for each argument that it was given, and a last
  one for the result, which is `out` if there is one. A word holds an integer, the bits of a
  float64, or the address of an `ArrayHeader`.
- A call stub is a record that starts with the address of `run(stub, words)`, which returns 0 on
  success.
- If the caller has no stub yet, or `run` fails, it calls `impls.kinds.njit.detours.take` with a
  signature and the address of the words. The signature is the op's name followed by `name:type` for
  each word. `take` makes the call in Python, and returns the address of the stub for later calls.

This module is outside the backend's package so that typing a call does not import that package.
"""

from typing import NamedTuple


class ArrayHeader[Word](NamedTuple):
    """`shape` and `strides` are the addresses of `ndim` words each. Strides are in bytes."""

    data: Word
    ndim: Word
    shape: Word
    strides: Word
