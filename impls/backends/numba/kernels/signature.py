"""The part of an op spec that a kernel's code depends on: its definition and its operand types."""

from functools import cache
from typing import NamedTuple

from impls.backends.numba.codegen.storage import StorageType
from impls.backends.numba.codegen.values import Scope
from impls.backends.numba.ir.graph import KernelGraph, OperandSignature
from impls.backends.numba.kernels import definitions
from impls.backends.numba.kernels.layout import MAX_ARRAYS, MAX_OPERANDS, order_operands
from impls.core.spec import OpSpec


class KernelSignature(NamedTuple):
    name: str
    """The name of a function in `definitions`, or of a selection kernel."""
    bits: int
    """The width of the working dtype."""
    operands: tuple[OperandSignature, ...]
    """In the order of `order_operands`."""
    prepass: KernelSignature | None

    @classmethod
    def from_spec(cls, spec: OpSpec) -> KernelSignature:
        operands = tuple(
            OperandSignature(
                operand.name,
                operand.layout,
                StorageType.from_dtype(operand.dtype),
                operand.is_output,
            )
            for operand in order_operands(spec)
        )
        prepass = cls.from_spec(spec.get_prepass_spec()) if spec.prepass else None
        signature = cls(spec.kernel_name, 8 * spec.working_dtype.itemsize, operands, prepass)
        assert len(operands) <= MAX_OPERANDS and signature.array_count <= MAX_ARRAYS
        return signature

    @property
    def array_count(self) -> int:
        return sum(operand.scope is not Scope.CALL for operand in self.operands)

    @property
    def is_selection(self) -> bool:
        """Whether the kernel outputs indices or a mask, and so is in `selection` with no graph."""
        outputs = (operand for operand in self.operands if operand.is_output)
        return any("float" not in output.storage.name for output in outputs)

    @property
    def graph(self) -> KernelGraph:
        """The traced definition. The first access must not be made while code is being emitted."""
        return _trace_definition(self)


@cache
def _trace_definition(signature: KernelSignature) -> KernelGraph:
    return KernelGraph(getattr(definitions, signature.name), signature.operands, signature.bits)
