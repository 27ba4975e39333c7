"""The segment ops and the linear ops, as PyTorch operations around this backend's row kernel.

For 16-bit features and weights, the products take 16-bit operands and give float32. The logits and
the sum for `dw` are then not rounded, and the logits' gradient is rounded once.
"""

from functools import cache

import torch

from impls.backends.triton.calls import compile_row_op
from impls.core.spec import OpSpec
from impls.core.tensor_namespace import TensorNamespace
from impls.core.tensors import describe_tensor, get_numpy_dtype
from impls.core.types import Arguments, Array, OpFunction, Results, pack_results
from impls.ops import OP_SCHEMAS

_MIN_BLOCK_ROWS, _MAX_BLOCK_ROWS = 1024, 4096
"""With fewer rows, a product spends its time on reading and writing the sum for `dw`."""
_BLOCK_COUNT = 12
"""Each logit of a block takes 6 bytes with its gradient. That is 1/4 of all logits in 16 bits."""


class _KernelNamespace(TensorNamespace):
    can_overwrite = True

    def call_op(self, op_name: str, arguments: Arguments) -> Results:
        """Unlike the public op, this takes an `out` of any float dtype."""
        schema = OP_SCHEMAS[op_name]
        described = [*map(describe_tensor, arguments)]
        position = schema.positions.get("out")
        if position is None or arguments[position] is None:
            return _compile_row_op(schema.infer_spec(described))(*arguments)
        described[position] = None
        spec = schema.infer_spec(described)
        dtype = get_numpy_dtype(arguments[position].dtype)
        outputs = (*spec.outputs[:-1], spec.outputs[-1]._replace(position=position, dtype=dtype))
        return _compile_row_op(spec._replace(outputs=outputs))(*arguments)

    def get_min_block_rows(self, row_count: int) -> int:
        block_rows = row_count // _BLOCK_COUNT // 256 * 256
        return min(max(block_rows, _MIN_BLOCK_ROWS), _MAX_BLOCK_ROWS)

    def get_product_dtype(self, working_dtype: torch.dtype, *dtypes: torch.dtype) -> torch.dtype:
        is_narrow = working_dtype is torch.float32 and len(set(dtypes)) == 1
        return dtypes[0] if is_narrow else working_dtype

    def matmul(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        if a.dtype.itemsize > 2:
            return a @ b
        if a.is_cpu:  # PyTorch has no `out_dtype` there
            return a.float() @ b.float()
        return torch.mm(a, b, out_dtype=torch.float32)

    def add_product(
        self, total: torch.Tensor | None, a: torch.Tensor, b: torch.Tensor
    ) -> torch.Tensor:
        if total is None or total.is_cpu:
            return super().add_product(total, a, b)
        options = {} if a.dtype is total.dtype else {"out_dtype": total.dtype}
        return torch.addmm(total, a, b, **options, out=total)

    def scale_and_cast(self, temporary: Array, factor: Array | float, dtype: torch.dtype) -> Array:
        out = temporary if dtype is temporary.dtype else torch.empty_like(temporary, dtype=dtype)
        return torch.mul(temporary, factor, out=out)


_compile_row_op = cache(compile_row_op)
_XP = _KernelNamespace(torch)


def compile_decomposition(spec: OpSpec) -> OpFunction:
    decompose = OP_SCHEMAS[spec.op_name].decomposition

    def run_decomposition(*arguments: Array) -> Results:
        assert decompose
        with torch.autocast("cpu" if arguments[0].is_cpu else "cuda", enabled=False):
            outputs = decompose(_XP, *arguments)
        return pack_results([output.contiguous() for output in outputs])

    return run_decomposition
