"""NumPy arrays. Lists, pandas objects and anything else without an adapter become these."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from impls.backends import registry, rows
from impls.core import memory
from impls.core.backend import BackendImplementation, KernelWithFastPath
from impls.core.namespace import ArrayNamespace, BlockFunction
from impls.core.spec import PER_ELEMENT, OpSpec
from impls.core.types import Arguments, Array, OpFunction, Results
from impls.dispatch.adapter import Adapter, ArgumentTypes, CompiledCall
from impls.dispatch.selection import AUTO, get_array_library, select_backend
from impls.dispatch.table import get_ops
from impls.dispatch.validation import validate_before
from impls.kinds import get_adapter, get_private_handler
from impls.ops import OP_SCHEMAS


class NumpyAdapter(Adapter):
    def __init__(self, framework: str = "numpy") -> None:
        """Tensors and `@njit` arrays also arrive as NumPy arrays, with their own `framework`."""
        self.framework = framework

    def compile(self, backend_name: str, spec: OpSpec, types: ArgumentTypes) -> CompiledCall:
        backend, library = select_backend(backend_name, spec), get_array_library(backend_name)
        decompose = _compile_decomposition(self, backend_name, spec)
        if library not in (None, "numpy"):
            run = get_adapter(str(library)).compile_for_numpy(backend_name, spec)
        else:
            run = backend.compile(spec) if backend else decompose
        guarded = memory.guard_output_memory(_guard_empty(run, decompose, spec), spec)
        return CompiledCall(
            validate_before(_guard_aliasing(guarded, spec), spec, types),
            run.make_fast_path if isinstance(run, KernelWithFastPath) else None,
        )


ADAPTER = NumpyAdapter()


class _NumpyNamespace(ArrayNamespace):
    can_overwrite = True

    def __init__(self, adapter: NumpyAdapter, backend_name: str) -> None:
        super().__init__(np, get_ops(backend_name))
        self._adapter, self._backend_name = adapter, backend_name

    @cached_property
    def _backend(self) -> BackendImplementation:
        name = self._backend_name
        return registry.load_backend(registry.get_default_name() if name == AUTO else name)

    def call_op(self, op_name: str, arguments: Arguments) -> Results:
        """Stay on the thread pool of the adapter's framework."""
        return get_private_handler(self._adapter, self._backend_name, op_name)(arguments)

    def cast_weights(self, w: np.ndarray, product_dtype: np.dtype) -> np.ndarray:
        return w

    def matmul(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return self._backend.multiply_matrices(a, b, self._adapter.framework)

    def add_product(self, total: np.ndarray | None, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return self._backend.add_product(total, a, b, self._adapter.framework)

    def map_row_blocks(
        self,
        compute_block: BlockFunction,
        operands: Sequence[np.ndarray],
        max_rows: int | None,
        is_kept: np.ndarray | None = None,
    ) -> tuple[list[Array], list[Array]]:
        row_count = len(operands[0])
        if is_kept is None or is_kept.all():
            outputs, sums = super().map_row_blocks(compute_block, operands, max_rows)
            return [*map(np.ascontiguousarray, outputs)], sums

        def gather_and_compute(indices: np.ndarray) -> tuple[list[Array], list[Array]]:
            return compute_block(*[operand[indices] for operand in operands])

        kept_rows = np.flatnonzero(is_kept)
        kept_outputs, sums = super().map_row_blocks(gather_and_compute, [kept_rows], max_rows)
        outputs = [np.zeros((row_count, *item.shape[1:]), item.dtype) for item in kept_outputs]
        for output, kept_output in zip(outputs, kept_outputs, strict=True):
            output[kept_rows] = kept_output
        return outputs, sums


def _compile_decomposition(adapter: NumpyAdapter, backend_name: str, spec: OpSpec) -> OpFunction:
    decompose, xp = OP_SCHEMAS[spec.op_name].decomposition, _NumpyNamespace(adapter, backend_name)

    @np.errstate(all="ignore")
    def run_decomposition(*arguments: Array) -> Results:
        assert decompose
        results = [*map(np.asarray, decompose(xp, *arguments))]
        for index, output in enumerate(spec.outputs):
            if output.position is not None:
                arguments[output.position][...] = results[index]
                results[index] = arguments[output.position]
        return rows.pack_outputs(spec, results)

    return run_decomposition


def _guard_empty(run: OpFunction, decompose: OpFunction, spec: OpSpec) -> OpFunction:
    """Wrap `run` so that it never receives an empty array, and may decline a call."""
    if not OP_SCHEMAS[spec.op_name].is_linear:
        return lambda *arguments: (
            run(*arguments) if arguments[0].size else rows.make_empty_results(spec, arguments)
        )
    arrays = [operand for operand in spec.inputs if operand.is_array]

    def run_unless_empty(*arguments: Array) -> Results:
        is_empty = not all(operand.get_value(arguments).size for operand in arrays)
        results = NotImplemented if is_empty else run(*arguments)
        return decompose(*arguments) if results is NotImplemented else results

    return run_unless_empty


def _guard_aliasing(run: OpFunction, spec: OpSpec) -> OpFunction:
    """Wrap `run` to copy any input that partially overlaps `out`."""
    pairs = [
        (source.position, out.position, source.layout is PER_ELEMENT)
        for out in spec.outputs
        for source in spec.inputs
        if out.position is not None and source.position is not None and source.is_array
    ]
    if not pairs:
        return run

    def copy_and_run(*arguments: np.ndarray) -> Results:
        copied = list(arguments)
        for source, out, may_equal_out in pairs:
            copied[source] = _copy_if_overlapping(arguments[source], arguments[out], may_equal_out)
        return run(*copied)

    return copy_and_run


def _copy_if_overlapping(source: np.ndarray, out: np.ndarray, may_equal_out: bool) -> np.ndarray:
    """Copy `source` if writing `out` could change elements of it that are yet to be read."""
    if not np.may_share_memory(source, out):
        return source
    equals_out = source is out or source.__array_interface__ == out.__array_interface__
    return source if equals_out and may_equal_out else source.copy()
