"""Encodes Python values as the 64-bit words that generated code reads."""

import struct
from collections.abc import Iterable

import numpy as np


def pack_records(*records: Iterable[int]) -> np.ndarray:
    """Concatenate `records` into an array of words that generated code can read."""
    return np.array([int(word) % 2**64 for record in records for word in record], np.uint64)


def encode_float64(number: float) -> int:
    """Return the word that holds the bits of `number`."""
    return struct.unpack("q", struct.pack("d", number))[0]
