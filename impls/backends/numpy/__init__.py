"""The NumPy backend: vectorized `formulas`, applied to cache-sized `blocks` of rows."""

from impls.backends import rows
from impls.backends.numpy import blocks, formulas
from impls.core.backend import BackendImplementation, accepts_operands
from impls.core.spec import OpSpec
from impls.core.types import OpFunction


class _NumpyBackend(BackendImplementation):
    def supports(self, spec: OpSpec) -> bool:
        return accepts_operands(getattr(formulas, spec.kernel_name, None), spec)

    def compile(self, spec: OpSpec) -> OpFunction:
        return rows.compile_row_filler(blocks.make_block_loop, spec)


BACKEND = _NumpyBackend()
