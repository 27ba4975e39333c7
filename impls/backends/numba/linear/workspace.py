"""The addresses of a running kernel's arrays, blocks and partial sums."""

from impls.backends.numba.codegen.cpu import CACHE_LINE
from impls.backends.numba.codegen.values import Value, ValueLike, select
from impls.backends.numba.kernels.arguments import KernelArguments
from impls.backends.numba.linear.arguments import LinearArrays, LinearParameters, LinearSignature


class Workspace:
    def __init__(self, signature: LinearSignature, arguments: KernelArguments) -> None:
        self.signature, self.launch = signature, arguments.load_launch_config()
        parameters = arguments.start + KernelArguments.DIMENSIONS
        self.parameters: LinearParameters[Value] = parameters.load_record(LinearParameters)
        self.arrays = arguments.operands.load_record(LinearArrays)
        self.start = (self.arrays.workspace + CACHE_LINE - 1) & -CACHE_LINE

    def locate_block(self, worker: Value) -> Value:
        return self.start + self.parameters.blocks_offset + worker * self.launch.workspace_stride

    def locate_dw(self, task: Value) -> Value:
        return self._locate_sum(task, self.arrays.dw, 0)

    def locate_dbias(self, task: Value) -> Value:
        end = self.parameters.partial_sums_bytes - 8
        offset = end - self.parameters.class_count * self.signature.itemsize
        return self._locate_sum(task, self.arrays.dbias, offset)

    def locate_total_loss(self, task: Value) -> Value:
        return self._locate_sum(task, self.arrays.losses, self.parameters.partial_sums_bytes - 8)

    def _locate_sum(self, task: Value, output: Value, offset: ValueLike) -> Value:
        """Task 0 accumulates directly into `output`, and each other task into a partial sum."""
        first = self.start + self.parameters.partial_sums_offset
        partial_sum = first + (task - 1) * self.parameters.partial_sums_bytes + offset
        return select(task == 0, output, partial_sum)
