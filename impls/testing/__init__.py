"""Inputs, reference implementations and error bounds for each public function, and checks.

The tests, the command line and the benchmarks all use them. asv loads this package from the
checkout, beside the `impls` of an older commit, so it imports nothing else of `impls`, and its
modules use relative imports.
"""

from .cases import CASES, FUNCTIONS, OPS, get_case
from .checks.api import assert_conforms
from .op_input import OpInput, UnsupportedError, make_op_input

__all__ = [
    "CASES",
    "FUNCTIONS",
    "OPS",
    "OpInput",
    "UnsupportedError",
    "assert_conforms",
    "get_case",
    "make_op_input",
]
